"""The one training step, for every layout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..conf.schema import OptimConfig
from ..model.parameters import Piece, place
from ..parallel.parallelize import ParallelModel
from ..parallel.shards import squared_gradient_norm, sum_shared_gradients
from .data.loader import Microbatches
from .hardware import peak_memory
from .optim.optimizer import make_optimizers


@dataclass(frozen=True)
class Totals:
    """Over all ranks, and the same on each."""

    loss: float  # per target
    grad_norm: float  # of that loss's gradient
    targets: int
    memory_by_stage: list[int]  # the peak of the fullest rank

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Engine:
    """Losses and gradients are sums, over microbatches and over ranks. Only the update divides by the targets."""

    def __init__(self, model: ParallelModel, config: OptimConfig) -> None:
        self.model = model
        self.clip_norm = config.clip_norm or math.inf
        self.optimizers = make_optimizers(model, config)
        self.updates = 0

    def step(self, microbatches: Microbatches, lr: float) -> Totals:
        """Every rank skips the update if the totals are not finite."""
        totals = self.compute_gradients(microbatches)
        if totals.finite:
            clip = min(self.clip_norm / (totals.grad_norm + 1e-6), 1)
            for optimizer in self.optimizers:
                optimizer.step(lr, clip / max(totals.targets, 1), self.updates)
            self.updates += 1
        for shard in self.model.shards:
            shard.parameter.grad = None
        return totals

    def compute_gradients(self, microbatches: Microbatches) -> Totals:
        loss = self.model.pipeline.forward_backward(microbatches.batches)
        sum_shared_gradients(self.model.shards)
        return self._totals(loss, squared_gradient_norm(self.model.shards, loss.device), microbatches.targets)

    def evaluate(self, microbatches: Microbatches) -> float:
        # Evaluation is too short to repay a compilation of its own.
        with torch.compiler.set_stance("force_eager"):
            loss = self.model.pipeline.forward(microbatches.batches)
        return self._totals(loss, torch.zeros_like(loss), microbatches.targets).loss

    def state(self) -> Iterator[tuple[Piece, Tensor]]:
        """Weights and optimizer state, under names that no layout changes."""
        yield from self.model.weights()
        for optimizer in self.optimizers:
            for kind, tensors in optimizer.state.items():
                for shard, tensor in tensors.items():
                    yield from place((replace(piece, name=f"{kind}/{piece.name}") for piece in shard.pieces), tensor)

    def _totals(self, loss: Tensor, squared_norm: Tensor, targets: int) -> Totals:
        """The step's only wait for the device."""
        mesh = self.model.mesh
        # A replica's tensor-parallel ranks all have its loss, and all its ranks have its targets. One of them reports.
        reports = mesh.tp.rank() == 0 and mesh.pp.rank() == mesh.pp.size() - 1
        counts = torch.zeros(1 + mesh.size, dtype=torch.float64, pin_memory=loss.is_cuda)
        counts[0], counts[1 + mesh.rank] = targets * reports, peak_memory(mesh.device)
        values = torch.cat([torch.stack([loss * reports, squared_norm]), counts.to(mesh.device, non_blocking=True)])

        loss_sum, squares, all_targets, *memory = mesh.sum(values)
        per_stage = mesh.stage.size()
        by_stage = [int(max(memory[first : first + per_stage])) for first in range(0, mesh.size, per_stage)]
        divisor = max(all_targets, 1)
        return Totals(loss_sum / divisor, math.sqrt(squares) / divisor, int(all_targets), by_stage)
