"""A transformers model with its loss, optimizers and schedule, as accelerate and DeepSpeed train it."""

import math
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..job import BETAS, FINAL_LR_FRACTION, WEIGHT_DECAY, Job
from ..shapes import Shape

# Fastest first.
ATTENTION_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


class CausalLM(nn.Module):
    """Returns the mean loss.

    Blocks are compiled one by one, and the head together with the loss. Compiled whole, transformers builds a dense
    attention mask, which loses the causal kernels.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        with torch.device(job.device):
            self.model = transformers.AutoModelForCausalLM.from_config(
                _config(job.shape), attn_implementation="sdpa", dtype=torch.float32
            )
        body = self.model.base_model
        self.blocks = list(body.layers if job.shape.is_llama else body.h)
        if job.shape.is_llama:
            # shardline's initial scale, as in GPT-2: the contenders of a race should start from the same model.
            for block in self.blocks:
                for residual in block.self_attn.o_proj, block.mlp.down_proj:
                    residual.weight.data /= math.sqrt(2 * job.shape.layers)
        if job.peer_settings.compile:
            for module in [*self.blocks, body.norm if job.shape.is_llama else body.ln_f]:
                module.compile(dynamic=False)
        elif job.trainer == "liger":
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama(model=self.model)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        with sdpa_kernel(ATTENTION_KERNELS, set_priority=True):
            hidden = self.model.base_model(input_ids=tokens, use_cache=False).last_hidden_state
        loss = self._liger_loss if self.job.trainer == "liger" else self._compiled_loss
        return loss(hidden.flatten(0, 1), targets.flatten())

    @torch.compile(dynamic=False)
    def _compiled_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.model.lm_head(hidden).float(), targets)

    def _liger_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        # Casting once selects its in-place matmuls. Its default, vocabulary / dim chunks, saves memory but is slow.
        dtype = torch.bfloat16 if self.job.precision == "bf16" else torch.float32
        weight = self.model.lm_head.weight.to(dtype)
        budget = math.ceil(len(weight) / (self.job.shape.dim * self.job.peer_settings.loss_chunks))
        return liger_fused_linear_cross_entropy(hidden.to(dtype), weight, targets, chunk_mem_const=budget)


def _config(shape: Shape) -> transformers.PretrainedConfig:
    vocab_size = 64 * math.ceil(shape.vocab_size / 64)  # as its guide advises: an odd size loses the fast matmuls
    if shape.is_llama:
        return transformers.LlamaConfig(
            hidden_size=shape.dim,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            intermediate_size=shape.ffn_dim,
            max_position_embeddings=shape.seq_len,
            rms_norm_eps=1e-5,
            vocab_size=vocab_size,
            tie_word_embeddings=shape.tied,
        )
    return transformers.GPT2Config(
        n_embd=shape.dim,
        n_layer=shape.layers,
        n_head=shape.heads,
        n_inner=shape.ffn_dim,
        n_positions=shape.seq_len,
        vocab_size=vocab_size,
        tie_word_embeddings=shape.tied,
        activation_function="gelu_pytorch_tanh",
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )


def build_optimizers(model: CausalLM, job: Job) -> list[torch.optim.Optimizer]:
    """AdamW, followed by Muon if that takes the blocks' matrices."""
    by_muon = [p for block in model.blocks for p in block.parameters() if p.ndim == 2 and job.optimizer == "muon"]
    rest = [p for p in model.parameters() if all(p is not other for other in by_muon)]
    groups = [
        {"params": [p for p in rest if p.ndim == 2], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in rest if p.ndim != 2], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, lr=job.lr, betas=BETAS, fused=True)
    if not by_muon:
        return [adamw]
    muon = torch.optim.Muon if job.precision == "bf16" else _MuonInFp32
    return [adamw, muon(by_muon, lr=job.lr, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")]


class _MuonInFp32(torch.optim.Muon):
    """torch's orthogonalises in bf16, which a CPU without it emulates many times more slowly."""

    def step(self, closure: None = None) -> None:
        with mock.patch.object(torch, "bfloat16", torch.float32):
            super().step(closure)


def build_schedule(optimizer: torch.optim.Optimizer, job: Job) -> torch.optim.lr_scheduler.LRScheduler:
    return transformers.get_scheduler(
        "cosine_warmup_with_min_lr",
        optimizer,
        num_warmup_steps=job.warmup_steps,
        num_training_steps=job.steps,
        scheduler_specific_kwargs={"min_lr_rate": FINAL_LR_FRACTION},
    )
