"""Searches the valid layouts of a cluster for those that fit, and ranks them by predicted speed."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice, product
from typing import Any

from ..model.errors import UserError
from ..model.spec import divisors
from .cluster import Device
from .layout import RECOMPUTE_MODES, Layout
from .memory import USABLE_MEMORY, Memory, estimate_memory
from .speed import StepTime, estimate_time
from .stages import blocks_per_stage
from .validity import check_layout, micro_batch_sizes
from .workload import Workload

# Past this many tokens in a microbatch, matmuls gain nothing more and memory only grows.
GPU_MICROBATCH_TOKENS = 65536  # for each tensor-parallel rank
CPU_MICROBATCH_TOKENS = {"fp32": 1024, "bf16": 2048}
LEAST_BYTES_PER_PARAMETER = 12  # a weight, its gradient and one moment
MOST_LAYOUTS = 30


@dataclass(frozen=True)
class Prediction:
    layout: Layout
    memory: Memory
    time: StepTime
    tokens_per_s: float
    mfu: float


@dataclass(order=True)
class _Candidate:
    seconds: float
    layout: Layout = field(compare=False)
    leanest: Layout = field(compare=False)  # of those that differ from it in micro-batch, recomputation and zero


@dataclass(frozen=True)
class Planner:
    work: Workload
    device: Device
    fixed: dict[str, Any]  # fields of the layout that the user has chosen
    hybrid: bool = False

    def predict(self, layout: Layout) -> Prediction:
        work, time = self.work, estimate_time(self.work, layout, self.device)
        speed = work.step_tokens / time.total
        mfu = speed * work.flops_per_token / (layout.ranks * self.device.flops(work.precision))
        return Prediction(layout, estimate_memory(work, layout), time, speed, mfu)

    def ranked(self, ranks: int) -> list[Prediction]:
        """The fastest grids of tp x pp x cp x dp, each with its fastest settings that fit. Best first.

        Saving memory only costs time. So the fastest candidate goes first, and if too large gives way to leaner ones.
        """
        fits, found, tried = cache(self._fits), {}, set()
        queue = [
            self._candidate(self._with(variant, size, 0), self._with(variant, sizes[0], -1))
            for grid in self.grids(ranks)
            for variant, sizes in self._variants(grid)
            if self._holds_state(variant)
            for size in sizes
        ]
        heapq.heapify(queue)
        while queue and len(found) < MOST_LAYOUTS:
            candidate = heapq.heappop(queue)
            layout = candidate.layout
            one_pass = layout.microbatches(self.work.batch_size) == 1  # which never holds whole gradients
            if layout.degrees in found or not (one_pass or fits(candidate.leanest)):
                continue
            if fits(layout):
                found[layout.degrees] = self.predict(replace(layout, split=self.fixed.get("split", ())))
                continue
            for leaner in set(self._leaner(layout)) - tried:
                tried.add(leaner)
                heapq.heappush(queue, self._candidate(leaner, candidate.leanest))
        return list(found.values())

    def smallest_cluster(self) -> int | None:
        """The fewest devices on which anything fits."""
        fewest = None
        for sized in self._cluster_sizes():
            smaller = [grid for grid in reversed(sized) if grid.ranks < (fewest or math.inf)]
            for variant, sizes in (first for grid in smaller for first in islice(self._variants(grid), 1)):
                if not (self._holds_state(variant) and self._fits(self._with(variant, sizes[0], -1))):
                    break  # the first variant is the leanest, and fewer replicas never need less memory
                fewest = variant.ranks
        return fewest

    def is_valid(self, ranks: int) -> bool:
        return any(True for grid in self.grids(ranks) for _ in self._variants(grid))

    def nearest_valid(self, ranks: int) -> int | None:
        """The most devices, up to `ranks`, that some layout can use. It gives up after a few hundred."""
        grids = [grid for sized in self._cluster_sizes() for grid in sized if grid.ranks < ranks]
        tried = heapq.nlargest(300, grids, key=lambda grid: grid.ranks)
        return next((grid.ranks for grid in tried for _ in self._variants(grid)), None)

    def grids(self, ranks: int) -> Iterator[Layout]:
        in_machine = min(ranks, self.device.per_machine)
        for replica in self._replicas(divisors(in_machine), divisors(ranks)):
            dp, left_over = divmod(ranks, replica.ranks)
            if not left_over and dp == self.fixed.get("dp", dp):
                yield replace(replica, dp=dp)

    def _cluster_sizes(self) -> Iterator[list[Layout]]:
        """For each tp x pp x cp, the grids that fill a part of one machine or whole machines, smallest first."""
        machine, degrees = self.device.per_machine, self._options("dp", divisors(self.work.batch_size))
        for replica in self._replicas(divisors(machine), range(1, self.work.spec.blocks + 2)):
            whole = (dp for dp in degrees if dp * replica.ranks <= machine or dp * replica.ranks % machine == 0)
            yield [replace(replica, dp=dp) for dp in whole]

    def _replicas(self, tensor_degrees: Sequence[int], pipeline_degrees: Sequence[int]) -> Iterator[Layout]:
        """Context parallelism is tried in powers of two, as far as there are heads to share out."""
        spec = self.work.spec
        pipelines = self._options("pp", [pp for pp in pipeline_degrees if pp <= spec.blocks + 1])
        for tp in self._options("tp", tensor_degrees):
            contexts = [2**power for power in range(max((spec.heads // tp).bit_length(), 1))]
            for pp, cp in product(pipelines, self._options("cp", contexts)):
                yield replace(Layout(**self.fixed), tp=tp, pp=pp, cp=cp, dp=1)

    def _variants(self, grid: Layout) -> Iterator[tuple[Layout, Sequence[int]]]:
        """By schedule and by how widely the state is shared, each with its micro-batch sizes, smallest first."""
        work, machine, found = self.work, self.device.per_machine, False
        in_machine = grid.hybrid_ranks(machine)
        groups = [None, *(size for size in (in_machine, 32 * in_machine) if 1 < size < grid.copies)]
        schedules = ["1f1b", "zero_bubble", "interleaved", "gpipe"] if grid.pp > 1 else ["1f1b"]
        for schedule in self._options("schedule", schedules):
            if schedule == "gpipe" and found:
                return  # it is never faster or leaner, but it takes any number of microbatches
            variant = replace(grid, schedule=schedule)
            sizes = self._options("micro_batch_size", _thinned(useful_micro_batches(work, variant)))
            if sizes and self.fault(replace(variant, micro_batch_size=sizes[0])) is None:
                found, split = True, blocks_per_stage(work, variant)  # once, which spares each estimate that
                for size in [in_machine] if self.hybrid else self._options("zero_ranks", groups):
                    shared = replace(variant, split=split, zero_ranks=size)
                    if not size or self.fault(replace(shared, micro_batch_size=sizes[0])) is None:
                        yield shared, sizes

    def fault(self, layout: Layout) -> UserError | None:
        try:
            check_layout(layout, self.work, self.device.per_machine)
        except UserError as error:
            return error
        return None

    def _savings(self, layout: Layout) -> dict[str, Sequence[Any]]:
        """The values of each setting that trades time for memory, fastest first."""
        every = {"recompute": RECOMPUTE_MODES, "zero": zero_stages(layout)}
        return {name: self._options(name, values) for name, values in every.items()}

    def _with(self, variant: Layout, size: int, place: int) -> Layout:
        chosen = {name: values[place] for name, values in self._savings(variant).items()}
        return replace(variant, micro_batch_size=size, **chosen)

    def _leaner(self, layout: Layout) -> Iterator[Layout]:
        for name, values in self._savings(layout).items():
            for value in values[values.index(getattr(layout, name)) + 1 :][:1]:
                yield replace(layout, **{name: value})

    def _candidate(self, layout: Layout, leanest: Layout) -> _Candidate:
        return _Candidate(estimate_time(self.work, layout, self.device).total, layout, leanest)

    def _options[T](self, name: str, values: Sequence[T]) -> Sequence[T]:
        return [self.fixed[name]] if name in self.fixed else values

    def _holds_state(self, layout: Layout) -> bool:
        state = LEAST_BYTES_PER_PARAMETER * self.work.spec.parameter_count / (layout.tp * layout.pp * layout.dp_shard)
        return state < USABLE_MEMORY * self.device.memory

    def _fits(self, layout: Layout) -> bool:
        return estimate_memory(self.work, layout).total <= USABLE_MEMORY * self.device.memory


def zero_stages(layout: Layout) -> tuple[int, ...]:
    """Fastest first."""
    return (1, 2, 3) if layout.copies > 1 else (1,)


def useful_micro_batches(work: Workload, layout: Layout) -> list[int]:
    """Smallest first."""
    valid = micro_batch_sizes(layout, work.batch_size)
    on_cpu = work.device_type == "cpu"
    tokens = CPU_MICROBATCH_TOKENS.get(work.precision, 0) if on_cpu else GPU_MICROBATCH_TOKENS * layout.tp
    most = tokens * layout.cp // max(work.seq_len, work.source_len)
    return [size for size in valid if size <= most] or valid[:1]


def _thinned(sizes: Iterable[int]) -> list[int]:
    """The largest below each power of two."""
    return list({(size - 1).bit_length(): size for size in sizes}.values())
