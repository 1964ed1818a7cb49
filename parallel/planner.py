"""Searches the valid layouts of a cluster for those that fit, and ranks them by predicted speed."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

from ..model.errors import UserError
from ..model.spec import divisors
from .cluster import Device
from .layout import RECOMPUTE_MODES, Layout, blocks_per_stage
from .memory import USABLE_MEMORY, Memory, estimate_memory
from .speed import StepTime, estimate_time
from .validity import check_layout, micro_batch_sizes
from .workload import Workload

T = TypeVar("T")
# Past this many tokens in a microbatch, matmuls gain nothing more and memory only grows.
MICROBATCH_TOKENS = {"cpu": 1024, "cuda": 65536}
LEAST_BYTES_PER_PARAMETER = 12  # a weight, its gradient and one moment


@dataclass(frozen=True)
class Prediction:
    layout: Layout
    memory: Memory
    time: StepTime
    tokens_per_s: float
    mfu: float


@dataclass(frozen=True)
class Planner:
    work: Workload
    device: Device
    fixed: dict[str, Any]  # fields of the layout that the user has chosen

    def predict(self, layout: Layout, memory: Memory | None = None) -> Prediction:
        work, time = self.work, estimate_time(self.work, layout, self.device)
        speed = work.batch_size * work.seq_len / time.total
        mfu = speed * work.spec.flops_per_token(work.seq_len) / (layout.ranks * self.device.flops(work.precision))
        return Prediction(layout, memory or estimate_memory(work, layout), time, speed, mfu)

    def ranked(self, ranks: int) -> list[Prediction]:
        """For each tp x pp x cp x dp, the fastest way to run it that fits. Best first."""
        best = (max(self._fitting(grid), key=_speed, default=None) for grid in self.grids(ranks))
        return sorted(filter(None, best), key=_speed, reverse=True)

    def smallest_cluster(self) -> int | None:
        """The fewest devices on which anything fits: part of a machine, or whole machines."""
        fewest, machine = None, self.device.per_machine
        replicas = self._options("dp", divisors(self.work.batch_size))
        for grid in self._replicas(range(1, self.work.spec.blocks + 2)):
            sized = (replace(grid, dp=dp) for dp in replicas)
            sized = [each for each in sized if each.ranks <= machine or each.ranks % machine == 0]
            enough = LEAST_BYTES_PER_PARAMETER * self.work.spec.parameter_count / self.device.memory
            sized = [each for each in sized if enough <= each.ranks < (fewest or math.inf)]
            for each in reversed(sized):  # more replicas never need more memory
                leanest = (self._with(variant, sizes[0], -1, -1) for variant, sizes in self._variants(each))
                fits = [self._fits(estimate_memory(self.work, layout)) for layout in leanest]
                if fits and not any(fits):
                    break
                fewest = each.ranks if fits else fewest
        return fewest

    def grids(self, ranks: int) -> Iterator[Layout]:
        for grid in self._replicas(divisors(ranks)):
            dp, left_over = divmod(ranks, grid.ranks)
            if not left_over and dp == self.fixed.get("dp", dp):
                yield replace(grid, dp=dp)

    def _replicas(self, pipelines: Sequence[int]) -> Iterator[Layout]:
        """Context parallelism is tried only as far as there are heads to share out."""
        for tp in self._options("tp", divisors(self.device.per_machine)):
            contexts = [cp for cp in divisors(self.work.seq_len) if cp == 1 or cp * tp <= self.work.spec.heads]
            for pp, cp in product(self._options("pp", pipelines), self._options("cp", contexts)):
                yield replace(Layout(**self.fixed), tp=tp, pp=pp, cp=cp, dp=1)

    def _variants(self, grid: Layout) -> Iterator[tuple[Layout, list[int]]]:
        """By schedule and by how widely the state is shared, each with its micro-batch sizes, smallest first."""
        work, machine, found = self.work, self.device.per_machine, False
        in_machine = math.gcd(grid.copies, max(machine // grid.tp, 1))
        groups = [size for size in (in_machine, 8 * in_machine, 64 * in_machine) if 1 < size < grid.copies]
        schedules = ["1f1b", "zero_bubble", "interleaved", "gpipe"] if grid.pp > 1 else ["1f1b"]
        for schedule in self._options("schedule", schedules):
            if schedule == "gpipe" and found:
                return  # it is never faster or leaner, but it takes any number of microbatches
            for zero_ranks in self._options("zero_ranks", [None, *groups]):
                variant = replace(grid, schedule=schedule, zero_ranks=zero_ranks)
                with suppress(UserError):
                    sizes = self._options("micro_batch_size", useful_micro_batches(work, variant))
                    check_layout(replace(variant, micro_batch_size=sizes[0] if sizes else 1), work, machine)
                    found = True
                    # Working the split out once spares each estimate that.
                    yield replace(variant, split=blocks_per_stage(work.spec, work.seq_len, variant)), list(sizes)

    def _fitting(self, grid: Layout) -> Iterator[Prediction]:
        """Recomputation and zero only cost time, so each goes no further than it must."""
        state = LEAST_BYTES_PER_PARAMETER * self.work.spec.parameter_count / (grid.tp * grid.pp)
        modes, stages = (len(self._choices(name, grid)) for name in ("recompute", "zero"))
        for variant, sizes in self._variants(grid):
            for size in sizes if state / variant.dp_shard < self.device.memory else ():
                open_stages = stages
                for mode in range(modes):
                    for stage in range(open_stages):
                        layout = self._with(variant, size, mode, stage)
                        if self._fits(memory := estimate_memory(self.work, layout)):
                            yield replace(self.predict(layout, memory), layout=replace(layout, split=grid.split))
                            open_stages = stage
                            break
                if open_stages == stages:
                    break  # nor would a larger micro-batch fit

    def _with(self, variant: Layout, size: int, mode: int, stage: int) -> Layout:
        recompute, zero = self._choices("recompute", variant)[mode], self._choices("zero", variant)[stage]
        return replace(variant, micro_batch_size=size, recompute=recompute, zero=zero)

    def _choices(self, name: str, layout: Layout) -> Sequence[Any]:
        return self._options(name, RECOMPUTE_MODES if name == "recompute" else zero_stages(layout))

    def _options(self, name: str, values: Sequence[T]) -> Sequence[T]:
        return [self.fixed[name]] if name in self.fixed else values

    def _fits(self, memory: Memory) -> bool:
        return memory.total <= USABLE_MEMORY * self.device.memory


def zero_stages(layout: Layout) -> tuple[int, ...]:
    """Fastest first."""
    return (1, 2, 3) if layout.copies > 1 else (1,)


def useful_micro_batches(work: Workload, layout: Layout) -> list[int]:
    """Smallest first."""
    valid = micro_batch_sizes(layout, work.batch_size)
    most = MICROBATCH_TOKENS[work.device_type] * layout.tp * layout.cp // work.seq_len
    return [size for size in valid if size <= most] or valid[:1]


def _speed(prediction: Prediction) -> float:
    return prediction.tokens_per_s
