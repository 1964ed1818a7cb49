"""torchtitan 0.3.0 on CPU, with FSDP, TP or 1F1B pipelining: compiled blocks and loss, no recomputation."""

from . import titan_patches  # noqa: F401

# isort: split
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw
from torchtitan.config import CommConfig, CompileConfig, ParallelismConfig, TrainingConfig
from torchtitan.models import llama3
from torchtitan.models.common import ComplexRoPE
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.protocols.model_spec import ModelSpec
from torchtitan.trainer import Trainer

from ..job import MAX_GRAD_NORM, Job
from ..shapes import Shape
from .loop import main
from .titan import TitanPeer


def model_spec(shape: Shape) -> ModelSpec:
    """Its debug Llama, resized. Its default, flex attention, has no backward on CPU."""
    with mock.patch.object(llama3, "get_attention_config", return_value=ScaledDotProductAttention.Config()):
        spec = llama3.model_registry("debugmodel")
        layers = llama3._build_llama3_layers(
            n_layers=shape.layers,
            dim=shape.dim,
            n_heads=shape.heads,
            n_kv_heads=shape.kv_heads,
            hidden_dim=shape.ffn_dim,
            rope=ComplexRoPE.Config(dim=shape.dim // shape.heads, max_seq_len=shape.seq_len),
            attn_backend="sdpa",
        )
    debug = spec.model
    model = replace(
        debug,
        dim=shape.dim,
        vocab_size=shape.vocab_size,
        enable_weight_tying=shape.tied,
        tok_embeddings=replace(debug.tok_embeddings, num_embeddings=shape.vocab_size, embedding_dim=shape.dim),
        layers=layers,
        norm=replace(debug.norm, normalized_shape=shape.dim),
        lm_head=replace(debug.lm_head, in_features=shape.dim, out_features=shape.vocab_size),
    )
    return replace(spec, model=model, state_dict_adapter=None)


def balanced_stages(shape: Shape) -> list[list[str]]:
    """Two stages of equal FLOPs. Its default counts the head as one block, and so overloads the last stage."""
    blocks = [f"layers.{index}" for index in range(shape.layers)]
    cut = round((shape.layers + shape.work.head_flops / shape.work.block_flops(*shape.work.stacks)) / 2)
    return [["tok_embeddings", *blocks[:cut]], [*blocks[cut:], "norm", "lm_head"]]


def build(job: Job) -> TitanPeer:
    shape, layout, settings = job.shape, job.layout, job.peer_settings
    loss = CrossEntropyLoss.Config(global_vocab_size=shape.vocab_size)
    if settings.loss_chunks > 1:
        loss = ChunkedLossWrapper.Config(loss_fn=loss, num_chunks=settings.loss_chunks)
    unused = SimpleNamespace(build=lambda **_: None)
    config = Trainer.Config(
        dump_folder=tempfile.mkdtemp(dir=job.data),
        model_spec=model_spec(shape),
        loss=loss,
        tokenizer=unused,
        dataloader=unused,
        optimizer=default_adamw(lr=job.lr),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=job.warmup_steps),
        training=TrainingConfig(
            steps=job.steps,
            seq_len=shape.seq_len,
            global_batch_size=shape.rows,
            local_batch_size=shape.rows if layout.pp > 1 else settings.micro_batch,
            mixed_precision_param="bfloat16" if job.precision == "bf16" else "float32",
            max_norm=MAX_GRAD_NORM,
            disable_cuda_graphs=True,
        ),
        parallelism=ParallelismConfig(
            spmd_backend="partial_dtensor",
            data_parallel_shard_degree=layout.dp,
            fsdp_reshard_after_forward="never",
            tensor_parallel_degree=layout.tp,
            pipeline_parallel_degree=layout.pp,
            pipeline_parallel_microbatch_size=settings.micro_batch,
            pipeline_parallel_schedule=settings.schedule,
            module_fqns_per_model_part=balanced_stages(shape),
        ),
        activation_checkpoint=None,
        compile=CompileConfig(enable=settings.compile),
        comm=CommConfig(trace_buf_size=0),
    )
    return TitanPeer(job, config.build())


if __name__ == "__main__":
    main(build)
