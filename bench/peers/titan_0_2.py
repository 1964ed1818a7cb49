"""torchtitan 0.2.2, the release for torch 2.11, on one GPU: compiled blocks and loss, no recomputation."""

import tempfile
from dataclasses import replace
from typing import Any

from torch import Tensor
from torchtitan.config import JobConfig
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer

from ..job import MAX_GRAD_NORM, Job
from .titan_peer import TitanPeer


class Driver(TitanPeer):
    def __init__(self, job: Job, trainer: Trainer) -> None:
        super().__init__(job, trainer)
        trainer.metrics_processor.log = lambda step, loss, *_, **__: self.losses.append(loss)

    def train_on(self, batches: list[tuple[Tensor, Tensor]]) -> None:
        self.trainer.step += 1
        self.trainer.train_step(({"input": tokens}, targets) for tokens, targets in batches)


def register_model(job: Job) -> str:
    shape, spec = job.shape, llama3.get_train_spec()
    args = llama3.TransformerModelArgs(
        dim=shape.dim,
        n_layers=shape.layers,
        n_heads=shape.heads,
        n_kv_heads=shape.kv_heads,
        vocab_size=shape.vocab_size,
        # It derives the FFN width; rounding a sliver up to a multiple of the wanted width gives that width.
        ffn_dim_multiplier=1 / shape.dim,
        multiple_of=shape.ffn_dim,
    )

    def build_optimizers(parts: list[Any], *rest: Any) -> Any:
        if shape.tied:  # this release cannot tie a Llama's head, and would pay for updating a second matrix
            parts[0].tok_embeddings.weight = parts[0].output.weight
        return spec.build_optimizers_fn(parts, *rest)

    name = f"llama3_{job.peer_settings}"  # a name can be registered only once
    changes = {"build_optimizers_fn": build_optimizers, "build_tokenizer_fn": None, "build_dataloader_fn": None}
    register_train_spec(name, replace(spec, model_args={"bench": args}, state_dict_adapter=None, **changes))
    return name


def build(job: Job) -> TitanPeer:
    config = JobConfig()
    config.job.dump_folder = tempfile.mkdtemp(dir=job.data)
    config.model.name, config.model.flavor = register_model(job), "bench"
    config.training.steps = job.steps
    config.training.seq_len = job.shape.seq_len
    config.training.global_batch_size = job.shape.rows
    config.training.local_batch_size = job.peer_settings.micro_batch
    config.training.mixed_precision_param = "bfloat16" if job.precision == "bf16" else "float32"
    config.training.max_norm = MAX_GRAD_NORM
    config.optimizer.lr = job.lr
    config.lr_scheduler.warmup_steps = job.warmup_steps
    config.activation_checkpoint.mode = "none"
    config.compile.enable = job.peer_settings.compile
    return Driver(job, Trainer(config))
