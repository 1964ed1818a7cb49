"""Which optimizer updates which parameter."""

from typing import Protocol

from torch import Tensor

from ...conf.schema import OptimConfig
from ...parallel.parallelize import ParallelModel
from ...parallel.shards import Shard
from .adamw import AdamW
from .muon import Muon


class Optimizer(Protocol):
    state: dict[str, dict[Shard, Tensor]]  # by kind; each tensor is laid out like its shard's weight

    def step(self, lr: float, gradient_scale: float, updates: int) -> None:
        """Update by `gradient_scale` times the gradients, which may be overwritten. `updates` came before this one."""
        ...


def make_optimizers(model: ParallelModel, config: OptimConfig) -> list[Optimizer]:
    if config.name == "adamw":
        return [AdamW(model.shards, config)]
    matrices = [shard for shard in model.shards if shard.in_block and shard.parameter.ndim == 2]
    others = [shard for shard in model.shards if shard not in matrices]
    return [Muon(matrices, config, model.mesh, model.dtype), AdamW(others, config)]
