"""The life of one rank in `shardline verify`, or in `torchrun -m shardline.train.verify [overrides]`.

The leader also trains the whole model alone, and after each backward pass all ranks compare their gradients with its.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..conf.schema import Config
from ..model.errors import UserError
from ..model.parameters import logical_parameters, place
from ..parallel.mesh import Mesh
from ..parallel.model import ParallelModel
from ..parallel.stages import describe
from .data.dataset import Data
from .data.loader import Loader, Microbatches
from .engine import Engine, Totals
from .hardware import on_all_cores
from .job import Job, Progress
from .origin import origin_of_training
from .process import run_as_rank
from .start import job_with_data
from .trial import trial_jobs
from .world import World, explaining_out_of_memory, joining

# Relative. After the first step the weights differ too, and an optimizer magnifies that where a gradient is near zero.
FIRST_TOLERANCE, LATER_TOLERANCE = 1e-4, 1e-3
# A gradient counts as at least this share of the whole norm. That of a key bias is nothing but rounding.
SMALLEST_GRADIENT = 1e-3


@dataclass(frozen=True)
class Difference:
    of: str
    step: int
    size: float

    @property
    def tolerance(self) -> float:
        return FIRST_TOLERANCE if self.step == 1 else LATER_TOLERANCE

    @property
    def agrees(self) -> bool:
        return self.size <= self.tolerance


def run(given: Config) -> None:
    with joining(given) as world:
        team = world.team
        config, origin = team.from_leader(lambda: origin_of_training(given, None))
        job, data = job_with_data(config, origin, world, Progress())
        trial, alone, changes = team.from_leader(lambda: trial_jobs(job, world.hardware))
        weights = origin.checked_weights(team) if origin else None
        if trial.config.model.encoder_layers < config.model.encoder_layers:
            weights = None  # the blocks have other numbers now
        if team.rank == 0:
            layout = describe(trial.work, trial.layout)
            print(f"Comparing {layout}", f"with one process, over {config.verify.steps} steps in fp32.", sep="\n")
            print(*(f"  {change}" for change in changes), sep="\n", flush=True)

        with explaining_out_of_memory(trial.layout):
            mesh, own_mesh = (Mesh(each.layout, world.device, world.timeout) for each in (trial, alone))
            reference = Engine.of(alone, own_mesh, weights) if mesh.is_leader else None
            differences = list(_compare(Engine.of(trial, mesh, weights), reference, trial, data, world))
        team.from_leader(lambda: _conclude(differences))


def _compare(engine: Engine, reference: Engine | None, job: Job, data: Data, world: World) -> Iterator[Difference]:
    train, lr = job.config.train, job.config.optim.lr or 0.0

    def batches_for(model: ParallelModel) -> Iterator[Microbatches]:
        loader = Loader(model.pipeline.layout, model.mesh.dp_rank, world.device)
        return loader.training(data.training, train.batch_size, train.seed, range(job.rows))

    batches, whole_batches = batches_for(engine.model), batches_for((reference or engine).model)
    for step in range(1, job.steps + 1):
        totals = engine.compute_gradients(next(batches))
        with on_all_cores():
            wanted = world.team.from_leader(lambda: reference and reference.compute_gradients(next(whole_batches)))
        assert wanted
        if not wanted.finite:
            raise UserError(
                f"At step {step} the loss or its gradient is not finite on one process, whatever the layout."
            )
        if reference:
            print(f"step {step}: loss {totals.loss:.6f} and {wanted.loss:.6f} on one process", flush=True)
        yield Difference("the loss", step, abs(totals.loss - wanted.loss) / max(wanted.loss, 1))
        for name, size in _gradient_differences(engine.model, reference and reference.model, wanted).items():
            yield Difference(name, step, size)
        yield Difference("the gradient norm", step, abs(totals.grad_norm - wanted.grad_norm) / (wanted.grad_norm or 1))
        if step < job.steps:  # nothing would show the last update
            engine.update(totals, lr, step - 1)
            if reference:
                with on_all_cores():
                    reference.update(wanted, lr, step - 1)


def _gradient_differences(model: ParallelModel, reference: ParallelModel | None, wanted: Totals) -> dict[str, float]:
    """Every copy of a gradient is compared. One whole gradient at a time is sent to all ranks."""
    own, whole = defaultdict(list), {}
    for piece, values in (each for shard in model.shards for each in place(shard.pieces, shard.gradient)):
        own[piece.name].append((piece, values))
    for shard in reference.shards if reference else ():
        whole |= {piece.name: values for piece, values in place(shard.pieces, shard.gradient)}

    device, parameters = model.mesh.device, logical_parameters(model.spec)
    squares = torch.zeros(len(parameters), 2, dtype=torch.float64, device=device)
    for sums, parameter in zip(squares, parameters, strict=True):
        expected = whole[parameter.name] if reference else torch.empty(parameter.shape, device=device)
        dist.broadcast(expected, src=0)
        for piece, values in own[parameter.name]:
            part = piece.in_logical(expected)
            sums += torch.stack([(values.to(device) - part).square().sum(), part.square().sum()])
    totals, floor = model.mesh.sum(squares.flatten()), SMALLEST_GRADIENT * wanted.grad_norm * wanted.targets or 1
    return {
        parameter.name: math.sqrt(error) / max(math.sqrt(size), floor)
        for parameter, error, size in zip(parameters, totals[::2], totals[1::2], strict=True)
    }


def _conclude(differences: list[Difference]) -> None:
    by_name = defaultdict(list)
    for difference in differences:
        by_name[difference.of].append(difference)
    width = max(map(len, by_name))
    print(f"\nThe largest relative difference (allowed: {FIRST_TOLERANCE:.0e} at step 1, then {LATER_TOLERANCE:.0e}):")
    for name, found in sorted(by_name.items(), key=lambda item: "." in item[0]):
        worst = max(found, key=lambda each: math.inf if math.isnan(each.size) else each.size)
        verdict = "" if all(each.agrees for each in found) else "  DISAGREES"
        print(f"  {name:{width}}  {worst.size:.1e} at step {worst.step}{verdict}", flush=True)
    if first := next((each for each in differences if not each.agrees), None):
        what = f"the gradient of {first.of}" if "." in first.of else first.of
        raise UserError(
            f"The layout disagrees with one process, first in {what} at step {first.step}: by {first.size:.1e}, where "
            f"{first.tolerance:.0e} is allowed. Turn off one kind of parallelism at a time, and train.compile, to find "
            "the cause."
        )
    print("The layout agrees with one process.", flush=True)


if __name__ == "__main__":
    run_as_rank("shardline.train.verify")
