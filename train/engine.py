"""The one training step, for every layout."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..conf.schema import OptimConfig
from ..model.batch import NO_TARGET
from ..model.initialise import initialise
from ..model.parameters import Piece, place
from ..model.stored import StoredTensors
from ..parallel.mesh import Mesh
from ..parallel.model import ParallelModel
from ..parallel.parallelize import parallelize
from ..parallel.shards import squared_gradient_norm, sum_shared_gradients
from .data.loader import Microbatches
from .hardware import peak_memory
from .job import Job
from .optim.optimizer import make_optimizers

type Wishes = Callable[[], list[int]]  # numbers for the ranks to agree on. They travel with the loss, at no cost


@dataclass(frozen=True)
class Totals:
    """Over all ranks, and the same on each."""

    loss: float  # per target
    grad_norm: float  # of that loss's gradient
    targets: int
    memory_by_stage: list[int]  # the peak of the fullest rank
    wishes: list[int]  # the largest of each

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Engine:
    """Losses and gradients are sums, over microbatches and over ranks. Only the update divides by the targets."""

    def __init__(self, model: ParallelModel, config: OptimConfig) -> None:
        self.model = model
        self.clip_norm = config.clip_norm or math.inf
        self.optimizers = make_optimizers(model, config)

    @classmethod
    def of(cls, job: Job, mesh: Mesh, weights: StoredTensors | None) -> "Engine":
        """Without `weights`, the model starts from random ones."""
        model = parallelize(job.work, job.layout, mesh, job.tuning)
        if weights:
            weights.load(model.weights())
        else:
            initialise(model.weights(), job.config.model, job.config.train.seed)
        return cls(model, job.config.optim)

    def step(self, microbatches: Microbatches, lr: float, updates: int, wishes: Wishes = list) -> Totals:
        totals = self.compute_gradients(microbatches, wishes)
        self.update(totals, lr, updates)
        return totals

    def update(self, totals: Totals, lr: float, updates: int) -> None:
        """`updates` came before this one. Every rank skips it if the totals are not finite."""
        if totals.finite:
            clip = min(self.clip_norm / (totals.grad_norm + 1e-6), 1)
            for optimizer in self.optimizers:
                optimizer.step(lr, clip / max(totals.targets, 1), updates)
        self.model.end_step()

    def try_out(self, microbatches: Microbatches) -> Totals:
        """On as few of a step's microbatches as the schedule takes, and with no update."""
        layout, batches = self.model.pipeline.layout, microbatches.batches
        batches = batches[: layout.microbatches_per_round(len(batches)) if layout.pp > 1 else 1]
        targets = sum(int((batch.targets != NO_TARGET).sum()) for batch in batches)
        totals = self.compute_gradients(Microbatches(batches, targets))
        self.model.end_step()
        return totals

    def compute_gradients(self, microbatches: Microbatches, wishes: Wishes = list) -> Totals:
        loss = self.model.pipeline.forward_backward(microbatches.batches)
        sum_shared_gradients(self.model.shards, loss.device)
        return self._totals(loss, squared_gradient_norm(self.model.shards, loss.device), microbatches.targets, wishes())

    def optimizer_state(self, owned: bool = False) -> Iterator[tuple[Piece, Tensor]]:
        """Under names that no layout changes. With `owned`, each piece is on one rank only."""
        for optimizer in self.optimizers:
            for kind, tensors in optimizer.state.items():
                for shard, tensor in tensors.items():
                    pieces = shard.pieces if shard.owned or not owned else ()
                    yield from place((replace(piece, name=f"{kind}/{piece.name}") for piece in pieces), tensor)

    def _totals(self, loss: Tensor, squared_norm: Tensor, targets: int, wishes: list[int]) -> Totals:
        """The step's only wait for the device."""
        mesh = self.model.mesh
        # Each rank fills its own column, so that one sum tells every rank all of them.
        table = torch.zeros(2 + len(wishes), mesh.size, dtype=torch.float64, pin_memory=loss.is_cuda)
        table[:, mesh.rank] = torch.tensor([targets * mesh.reports_targets, peak_memory(mesh.device), *wishes])
        sums = torch.stack([loss * mesh.reports_loss, squared_norm])
        loss_sum, squares, *cells = mesh.sum(torch.cat([sums, table.flatten().to(mesh.device, non_blocking=True)]))

        counts, memory, *wished = _split(list(map(int, cells)), mesh.size)
        by_stage, divisor = list(map(max, _split(memory, mesh.stage.size()))), max(sum(counts), 1)
        return Totals(loss_sum / divisor, math.sqrt(squares) / divisor, sum(counts), by_stage, list(map(max, wished)))


def evaluate(model: ParallelModel, passes: Iterable[Microbatches]) -> tuple[float, int]:
    """The loss per target over all ranks, and the number of targets."""
    mesh = model.mesh
    sums = torch.zeros(2, dtype=torch.float64, device=mesh.device)
    with model.pipeline.inference():
        for microbatches in passes:
            losses = [model.pipeline.forward(batch) for batch in microbatches.batches]
            if mesh.reports_loss:
                sums[0] += sum(loss for loss in losses if loss is not None)
                sums[1] += microbatches.targets * mesh.reports_targets
    loss, targets = mesh.sum(sums)
    return loss / max(targets, 1), int(targets)


def _split(values: list[int], length: int) -> list[list[int]]:
    return [values[first : first + length] for first in range(0, len(values), length)]
