"""How a step's work is divided among ranks, and which divisions are valid. Arithmetic only: no torch."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from ..model.errors import UserError, listing
from ..model.spec import ModelSpec, divisors

STAGES_PER_RANK = {"gpipe": 1, "1f1b": 1, "interleaved": 2}  # by schedule
RECOMPUTE_MODES = ("none", "selective", "full")  # fastest first


@dataclass(frozen=True)
class Layout:
    """The settings that change speed and memory, but not the result."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    zero: int = 1
    schedule: str = "1f1b"
    micro_batch_size: int = 1
    recompute: str = "none"
    unit_entries: int = 2**22  # smaller modules share an FSDP unit, or the latency of its collectives would dominate
    round_depth: int = 16  # see `microbatches_per_round`

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def stages(self) -> int:
        return self.pp * STAGES_PER_RANK[self.schedule] if self.pp > 1 else 1

    @property
    def dp_shard(self) -> int:
        return self.dp if self.zero else 1

    def stages_of(self, pp_rank: int) -> range:
        return range(pp_rank, self.stages, self.pp)

    def microbatches(self, batch_size: int) -> int:
        return batch_size // (self.dp * self.micro_batch_size)

    def microbatches_per_round(self, microbatches: int) -> int:
        """A schedule keeps buffers for every microbatch that it is given, so a large step is given to it in rounds.

        A round has at least `round_depth` microbatches per rank, which keeps its bubble below 1 / `round_depth`.
        """
        long_enough = (count for count in divisors(microbatches) if count >= self.round_depth * self.pp)
        return next(filter(self.can_schedule, long_enough), microbatches)

    def can_schedule(self, microbatches: int) -> bool:
        if self.schedule == "interleaved":
            return microbatches % self.pp == 0
        return self.schedule == "gpipe" or microbatches >= self.pp


def split_layers(spec: ModelSpec, seq_len: int, stages: int) -> list[range]:
    """Each stage's blocks, such that the costliest stage is as cheap as can be. The last may hold the head alone."""
    counts = [0] * stages

    def cost(stage: int) -> int:
        return counts[stage] * spec.block_flops(seq_len) + (spec.head_flops if stage == stages - 1 else 0)

    for _ in range(spec.layers):
        # Ties go to later stages, which keep fewer microbatches in memory.
        counts[min(reversed(range(stages)), key=cost)] += 1
    return [range(*bounds) for bounds in pairwise(accumulate(counts, initial=0))]


def split_heads(spec: ModelSpec, tp: int) -> list[tuple[range, range]]:
    """Each tensor-parallel rank's query heads, and the KV heads that they read. Ranks may differ in how many."""
    group = spec.heads // spec.kv_heads
    if tp <= spec.kv_heads:
        return [(range(keys.start * group, keys.stop * group), keys) for keys in _deal(range(spec.kv_heads), tp)]
    return [
        (queries, range(key, key + 1))
        for key, ranks in enumerate(_deal(range(tp), spec.kv_heads))
        for queries in _deal(range(key * group, (key + 1) * group), len(ranks))
    ]


def _deal(items: range, hands: int) -> list[range]:
    return [items[len(items) * hand // hands : len(items) * (hand + 1) // hands] for hand in range(hands)]


def micro_batch_sizes(layout: Layout, batch_size: int) -> list[int]:
    """Those that divide a replica's rows into a number of microbatches that the schedule takes."""
    rows = batch_size // layout.dp
    return [size for size in divisors(rows) if layout.can_schedule(rows // size)]


def check_degrees(layout: Layout, spec: ModelSpec, seq_len: int, batch_size: int) -> None:
    tps = [tp for tp in divisors(seq_len) if tp <= spec.heads]
    if layout.tp not in tps:
        raise UserError(
            f"parallel.tp={layout.tp} must be at most model.heads={spec.heads}, and divide data.seq_len={seq_len}. "
            f"Choose parallel.tp from: {listing(tps)}."
        )
    if layout.stages > spec.layers + 1:
        most = max((spec.layers + 1) // STAGES_PER_RANK[layout.schedule], 1)
        raise UserError(
            f"parallel.pp={layout.pp} makes {layout.stages} stages, but {spec.layers} blocks and the head fill at most "
            f"{spec.layers + 1}. Choose parallel.pp from 1 to {most}."
        )
    if batch_size % layout.dp:
        below = batch_size - batch_size % layout.dp
        raise UserError(
            f"train.batch_size={batch_size} does not divide among parallel.dp={layout.dp} replicas. "
            f"Choose train.batch_size from: {listing(filter(None, (below, below + layout.dp)))}, ..., "
            f"or parallel.dp from: {listing(divisors(batch_size))}."
        )
    if not micro_batch_sizes(layout, batch_size):
        unit = layout.dp * layout.pp
        raise UserError(
            f"train.batch_size={batch_size} cannot be cut into the microbatches that parallel.pp={layout.pp} needs "
            f"with parallel.schedule={layout.schedule}. Choose train.batch_size from: {unit}, {2 * unit}, {3 * unit}, "
            "..., or set parallel.schedule=gpipe."
        )


def check_micro_batch(layout: Layout, batch_size: int) -> None:
    sizes = micro_batch_sizes(layout, batch_size)
    if layout.micro_batch_size not in sizes:
        pipeline = f", in enough microbatches for parallel.pp={layout.pp}" if layout.pp > 1 else ""
        raise UserError(
            f"train.micro_batch_size={layout.micro_batch_size} must divide the {batch_size // layout.dp} rows of each "
            f"replica (train.batch_size={batch_size}, parallel.dp={layout.dp}){pipeline}. "
            f"Choose train.micro_batch_size from: {listing(sizes)}."
        )
