"""Predicts the time of a step: FLOPs and bytes over the device's rates, put together as the schedule runs them."""

import math
from typing import NamedTuple

from .cluster import Device
from .layout import Layout, blocks_per_stage
from .workload import Workload

ELEMENTWISE_PASSES = {True: 5, False: 12}  # over a block's activations, forward and backward; compiled or not
ATTAINED_BANDWIDTH = 0.8  # of a data sheet's, for memory and for links
FP8_GAIN = 0.5  # of what its peak promises. The rest goes to scaling and casting
OVERLAP_COST = 0.1  # a collective that runs beside a matmul takes some of its cores


class StepTime(NamedTuple):
    """Seconds, on the rank that the others wait for."""

    compute: float
    communication: float  # that compute does not hide
    bubble: float

    @property
    def total(self) -> float:
        return sum(self)


class _Pass(NamedTuple):
    """Seconds for a microbatch, forward and backward."""

    compute: float
    communication: float
    deferrable: float  # the part of `compute` that makes the matrices' gradients


def estimate_time(work: Workload, layout: Layout, device: Device) -> StepTime:
    rates = _Rates(work, layout, device)
    block, head, message = rates.block(), rates.head(), rates.message()
    counts, microbatches = blocks_per_stage(work.spec, work.seq_len, layout), layout.microbatches(work.batch_size)
    rounds, loops = microbatches // layout.microbatches_per_round(microbatches), layout.stages // layout.pp
    slowest, fill, deferrable_before, known = StepTime(0, 0, 0), 0.0, 0.0, {}
    for rank in range(layout.pp):
        blocks, last = sum(counts[rank :: layout.pp]), rank == layout.pp - 1
        if (key := (blocks, rank == 0, last)) not in known:
            own = _Pass(*(blocks * each + last * other for each, other in zip(block, head, strict=True)))
            known[key] = own, rates.state(*key, own.compute, microbatches)
        own, (update, exchange) = known[key]
        # A rank idles while the first microbatch comes to it, and while the last goes back.
        idle = fill
        if layout.defers_weight_gradients:
            idle = max(fill - deferrable_before - rank * own.deferrable, fill / 3)
        communication = microbatches * (own.communication + loops * message) + exchange
        time = StepTime(microbatches * own.compute + update, communication, rounds * idle / loops)
        slowest = max(slowest, time, key=sum)
        fill += own.compute + own.communication + loops * message
        deferrable_before += own.deferrable
    return slowest


class _Rates:
    def __init__(self, work: Workload, layout: Layout, device: Device) -> None:
        self.work, self.layout, self.device = work, layout, device
        self.share, self.tokens, self.size = work.share(layout), work.tokens(layout), work.itemsize
        self.peak = device.flops(work.precision)
        self.matmul = self.peak * device.matmul_efficiency
        self.memory = device.memory_bandwidth * ATTAINED_BANDWIDTH
        self.overlaps = device.type == "cuda"
        self.hidden = self.tokens * work.spec.dim * self.size

    def block(self) -> _Pass:
        work, layout, share, spec = self.work, self.layout, self.share, self.work.spec
        matmuls = 6 * share.block * self.tokens / self.matmul
        if work.precision == "fp8":
            matmuls *= 1 - FP8_GAIN * (1 - self.peak / self.device.fp8_flops)
        attention = spec.attention_flops(work.seq_len) * share.attending_q / (spec.heads * spec.head_dim)
        attention *= self.tokens / (self.peak * self.device.attention_efficiency)
        values = 4 * spec.dim / layout.tp + 2 * share.q + 2 * share.kv + share.up + share.ffn
        elementwise = ELEMENTWISE_PASSES[work.compile] * values * self.tokens * self.size / self.memory
        again = {"none": 0, "selective": elementwise, "full": matmuls + attention + elementwise}[layout.recompute] / 3
        # Each microbatch reads the weights twice, and adds to their fp32 gradient.
        compute = matmuls + attention + elementwise + again + share.block * (3 * self.size + 8) / self.memory
        host = self.device.block_seconds * (1 if work.compile else 2) * (1 if layout.recompute == "none" else 4 / 3)

        gathers = {"none": 8, "selective": 10, "full": 11}[layout.recompute]
        exchanged = (2 * share.attending_q + 2 * share.attending_kv) * self.tokens * self.size / 2
        communication = gathers * self._collective(self.hidden, layout.tp, 1)
        communication += (4 if layout.recompute == "none" else 6) * self._collective(
            exchanged, layout.cp, layout.tp, True
        )
        return _Pass(max(compute, host) if self.overlaps else compute + host, communication, matmuls / 3)

    def head(self) -> _Pass:
        table, logits = self.share.vocabulary * self.work.spec.dim, self.share.vocabulary * self.tokens
        matmuls = 6 * table * self.tokens / self.matmul
        traffic = logits * self.size * (2 if self.overlaps or self.work.compile else 8) + table * (2 * self.size + 8)
        return _Pass(matmuls + traffic / self.memory, 4 * self._collective(self.hidden, self.layout.tp, 1), matmuls / 3)

    def message(self) -> float:
        """Between stages, forward and backward."""
        layout = self.layout
        return (layout.pp > 1) * 4 * self._collective(self.hidden / layout.tp, 2, layout.ranks // layout.pp, True)

    def state(self, blocks: int, first: bool, last: bool, one_pass: float, passes: int) -> tuple[float, float]:
        """A step's time for gathering, reducing and updating weights: on the device, and waiting for the others."""
        work, layout, size, shards = self.work, self.layout, self.size, self.layout.dp_shard
        table, matrices = self.share.vocabulary * work.spec.dim, blocks * self.share.block
        entries = matrices + table * (1 if first and last and work.spec.tie_embeddings else first + last)
        update, exchange = 32 * entries / shards / self.memory, 0.0
        if work.optimizer == "muon" and blocks:
            workers = min(layout.copies * layout.tp, blocks * len(work.spec.block_matrices))
            update += blocks * _newton_schulz_flops(work.spec.block_matrices) / workers / self.matmul
            whole = matrices * layout.tp * size / workers
            exchange += 2 * self._collective(whole, layout.copies * layout.tp, 1, True)
        if work.spec.tie_embeddings and first != last:
            exchange += 2 * self._collective(4 * table / shards, 2, layout.ranks // layout.pp, True)
        if not work.uses_fsdp(layout):
            return update, exchange

        units = min(blocks, math.ceil(matrices / max(layout.unit_entries, 1))) + first + last
        gathers, reductions = 2 * passes if layout.zero == 3 else 1, passes if layout.zero >= 2 else 1
        update += entries * (gathers * (4 / shards + 3 * size) + reductions * (8 + 12 / shards)) / self.memory
        gather = units * self._collective(size * entries / units, shards, layout.tp)
        reduction = units * self._collective(4 * entries / units, shards, layout.tp)
        replicas = layout.copies // shards
        reduction += 2 * units * self._collective(4 * entries / shards / units, replicas, layout.tp * shards)
        forward = self._exposed(gather, one_pass / 3, units)
        backward = self._exposed(reduction + gather * (layout.zero == 3), 2 * one_pass / 3, units)
        return update, exchange + forward * (passes if layout.zero == 3 else 1) + backward * reductions

    def _exposed(self, seconds: float, beside: float, units: int) -> float:
        """The first or last unit's collective has nothing beside it."""
        hidden = min(seconds * (units - 1) / units, beside) * self.overlaps
        return seconds - hidden * (1 - OVERLAP_COST)

    def _collective(self, size: float, ranks: int, stride: int, direct: bool = False) -> float:
        """An all-gather that yields `size` bytes, among ranks `stride` apart; if `direct`, an all-to-all of as many."""
        if ranks == 1:
            return 0.0
        device, bandwidth = self.device, self.device.link_bandwidth
        if ranks * stride > device.per_machine:
            # A ring leaves a machine once, over the network cards of all its ranks there.
            cards = 1 if direct else max(device.per_machine // stride, 1)
            bandwidth = min(bandwidth, device.network_bandwidth * cards)
        return size * (ranks - 1) / ranks / (bandwidth * ATTAINED_BANDWIDTH) + device.latency * (1 if direct else ranks)


def _newton_schulz_flops(shapes: list[tuple[int, int]]) -> int:
    return sum(5 * min(shape) ** 2 * (4 * max(shape) + 2 * min(shape)) for shape in shapes)
