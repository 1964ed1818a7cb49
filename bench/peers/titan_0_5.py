"""torchtitan 0.5 with FSDP, TP or pipelining: compiled, with fused AdamW and no recomputation.

On a GPU it keeps its CUDA graphs and its default attention, for which FlashAttention 3 (Hopper) or 4 (Blackwell) must
be installed. That path has never been run.
"""

from . import titan_patches  # noqa: F401

# isort: split
import tempfile
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn import functional as F
from torchtitan.components.data import TokenizedTrainingMicrobatch
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import CommConfig, Configurable, DebugConfig, PrecisionConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common import ComplexRoPE, Linear
from torchtitan.models.common.attention import InnerAttention
from torchtitan.models.llama3 import Llama3Model, flavors
from torchtitan.trainer import Trainer

from ..job import MAX_GRAD_NORM, Job
from ..shapes import Shape
from .titan_peer import TitanPeer


class RowAttention(InnerAttention):
    """Causal attention within rows of one length. Its own kernels, varlen and flex, cannot train on a CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        seq_len: int

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.seq_len = config.seq_len

    def forward(
        self, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, *, attention_metadata: None, **options: Any
    ) -> Tensor:
        """Its sharding plan finds the arguments by these names, which spell their axes: tokens, heads, features."""
        q, k, v = (each.unflatten(0, (-1, self.seq_len)).transpose(1, 2) for each in (q_THK, k_THK, v_THV))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, **options).transpose(1, 2).flatten(0, 1)


@dataclass(kw_only=True, slots=True)
class Unused(Configurable.Config):
    """Stands in for the tokenizer and the loader."""

    max_num_documents: int | None = None

    def build(self, **_: Any) -> None:
        return None


class Driver(TitanPeer):
    def __init__(self, job: Job, trainer: Trainer) -> None:
        super().__init__(job, trainer)
        trainer.metrics_processor.log_async = lambda step, loss, *_, **__: self.losses.append(loss.item())

    def train_on(self, batches: list[tuple[Tensor, Tensor]]) -> None:
        self.trainer.train_step(pack(tokens, targets) for tokens, targets in batches)

    def close(self) -> None:
        super().close()
        _clear_sharding_prop_cache()  # it would hand this job's mesh to the next, which FSDP rejects


def pack(tokens: Tensor, targets: Tensor) -> TokenizedTrainingMicrobatch:
    """One flat sequence, in which each row is a document."""
    rows, seq_len = tokens.shape
    return TokenizedTrainingMicrobatch(
        input=tokens.flatten(),
        labels=targets.flatten(),
        positions=torch.arange(seq_len).repeat(rows),
        padding_mask=torch.zeros(tokens.numel(), dtype=torch.bool),
        loss_token_counts=torch.tensor(tokens.numel()),
        routing_token_counts=torch.tensor([tokens.numel()]),
    )


def model_config(job: Job, parallelism: ParallelismConfig) -> Llama3Model.Config:
    """Its debug Llama, resized."""
    shape = job.shape
    debug = flavors.build_model_config("debugmodel", parallelism=parallelism, seq_len=shape.seq_len)
    attention = debug.layers[0].attention.inner_attention
    if job.device == "cpu":
        attention = RowAttention.Config(seq_len=shape.seq_len)
    with mock.patch.object(flavors, "get_attention_config", return_value=attention):
        layers = flavors._build_llama3_layers(
            n_layers=shape.layers,
            dim=shape.dim,
            n_heads=shape.heads,
            n_kv_heads=shape.kv_heads,
            hidden_dim=shape.ffn_dim,
            rope=ComplexRoPE.Config(dim=shape.dim // shape.heads, max_context_length=shape.seq_len),
            attn_backend="",
            enable_sp=parallelism.enable_sequence_parallel,
        )
    head_init = flavors._output_linear_init(shape.dim)
    return replace(
        debug,
        dim=shape.dim,
        vocab_size=shape.vocab_size,
        enable_weight_tying=shape.tied,
        tok_embeddings=replace(debug.tok_embeddings, num_embeddings=shape.vocab_size, embedding_dim=shape.dim),
        layers=layers,
        norm=replace(debug.norm, normalized_shape=shape.dim),
        lm_head=replace(debug.lm_head, in_features=shape.dim, out_features=shape.vocab_size, param_init=head_init),
    )


def balanced_stages(shape: Shape) -> list[list[str]]:
    """Two stages of equal FLOPs. Its default counts the head as one block, and so overloads the last stage."""
    blocks = [f"layers.{index}" for index in range(shape.layers)]
    cut = round((shape.layers + shape.work.head_flops / shape.work.block_flops(*shape.work.stacks)) / 2)
    return [["tok_embeddings", *blocks[:cut]], [*blocks[cut:], "norm", "lm_head"]]


def add_gradients_out_of_place(module: nn.Module) -> None:
    for linear in module.modules():
        if isinstance(linear, Linear):
            linear.inplace_wgrad_accum = False


def adapt_to_cpu(part: Llama3Model, precision: str) -> None:
    for module in part.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no pre-multiplied sum
    if precision == "bf16":
        add_gradients_out_of_place(part)  # no CPU matmul takes bf16 and gives fp32


def compile_blocks(part: Llama3Model) -> None:
    for block in part.layers.values():
        add_gradients_out_of_place(block)  # adding in place cannot be traced
        block.forward = torch.compile(block.forward, fullgraph=True)


def build(job: Job) -> TitanPeer:
    shape, layout, settings = job.shape, job.layout, job.peer_settings
    parallelism = ParallelismConfig(
        data_parallel_replicate_degree=layout.dp if settings.replicas else 1,
        data_parallel_shard_degree=1 if settings.replicas else layout.dp,
        fsdp_reshard_after_forward="never",
        fsdp_defer_gradient_reduction=True,
        tensor_parallel_degree=layout.tp,
        enable_sequence_parallel=settings.sequence_parallel,
        pipeline_parallel_degree=layout.pp,
        pipeline_parallel_schedule=settings.schedule,
        pipeline_parallel_module_fqns_per_model_part=balanced_stages(shape),
        num_pp_microbatches=shape.rows // settings.micro_batch,
    )
    model = model_config(job, parallelism)
    if not settings.compile:
        model.local_compile.regions = []
    loss = CrossEntropyLoss.Config(global_vocab_size=shape.vocab_size)
    if settings.loss_chunks > 1:
        loss = ChunkedLossWrapper.Config(loss_fn=loss, num_chunks=settings.loss_chunks)
    trainer = Trainer.Config(
        dump_folder=tempfile.mkdtemp(dir=job.data),
        model=model,
        loss=loss,
        tokenizer=Unused(),
        dataloader=Unused(max_num_documents=settings.micro_batch),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=job.lr, fused=True)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=job.warmup_steps),
            max_norm=MAX_GRAD_NORM,
        ),
        training=TrainingConfig(
            steps=job.steps,
            num_tokens_per_train_step=shape.tokens_per_step,
            num_tokens_per_microbatch_per_dp_rank=settings.micro_batch * shape.seq_len,
            disable_accelerator_graphs=job.device == "cpu",
        ),
        precision=PrecisionConfig(param_dtype="bfloat16" if job.precision == "bf16" else "float32"),
        parallelism=parallelism,
        activation_remat=None,
        comm=CommConfig(trace_buf_size=0),
        debug=DebugConfig(seed=job.seed),
    ).build()
    for part in trainer.engine.model_parts:
        if job.device == "cpu":
            adapt_to_cpu(part, job.precision)
        if settings.whole_blocks:
            compile_blocks(part)
    # Zero-bubble goes backward twice through one graph, so the first pass must not overwrite what was saved.
    torch._functorch.config.donated_buffer = "ZeroBubble" not in settings.schedule
    return Driver(job, trainer)
