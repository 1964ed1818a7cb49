"""How a step's work is divided among ranks. Arithmetic only: no torch."""

import math
from dataclasses import dataclass

from ..model.spec import ModelSpec, divisors

STAGES_PER_RANK = {"gpipe": 1, "1f1b": 1, "interleaved": 2, "zero_bubble": 1}  # by schedule, unless split by hand
LOOPING = ("interleaved", "zero_bubble")  # a microbatch may pass each rank several times
VOCABULARY_MULTIPLE = 64  # matmul kernels are much slower on odd sizes such as GPT-2's 50,257
ENGINES = ("torch", "deepspeed")
RECOMPUTE_MODES = ("none", "selective", "full")  # fastest first


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The settings that change speed and memory, but not the result."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    dp: int = 1
    zero: int = 1
    zero_ranks: int | None = None  # that share out one copy of the state. None: all dp x cp
    engine: str = "torch"
    offload: bool = False
    schedule: str = "1f1b"
    split: tuple[int, ...] = ()  # blocks per stage. Empty: by cost
    micro_batch_size: int = 1
    recompute: str = "none"
    unit_entries: int = 2**22  # smaller modules share an FSDP unit, or the latency of its collectives would dominate
    embedding_waits: bool | None = None  # None: as suits the workload
    spread_vocabulary: bool | None = None  # likewise
    round_depth: int = 16  # see `microbatches_per_round`

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.cp * self.dp

    @property
    def degrees(self) -> str:
        named = {"tp": self.tp, "pp": self.pp, "cp": self.cp, "dp": self.dp}
        return " x ".join(f"parallel.{name}={size}" for name, size in named.items() if name != "cp" or size > 1)

    @property
    def stages(self) -> int:
        return len(self.split) or (self.pp * STAGES_PER_RANK[self.schedule] if self.pp > 1 else 1)

    @property
    def copies(self) -> int:
        """Ranks that compute with the same weights, each on its own tokens."""
        return self.dp * self.cp

    @property
    def dp_shard(self) -> int:
        return (self.zero_ranks or self.copies) if self.zero else 1

    @property
    def defers_weight_gradients(self) -> bool:
        return self.schedule == "zero_bubble" and self.pp > 1

    def hybrid_ranks(self, local_ranks: int) -> int:
        """The copies that lie in one machine."""
        return math.gcd(self.copies, max(local_ranks // self.tp, 1))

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
        if self.schedule in LOOPING:
            return microbatches % self.pp == 0
        return self.schedule == "gpipe" or microbatches >= self.pp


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


def padded_vocabulary(spec: ModelSpec, ranks: int) -> int:
    """Rows of the embedding and the head on each of the ranks that split them."""
    return VOCABULARY_MULTIPLE * math.ceil(spec.vocab_size / (VOCABULARY_MULTIPLE * ranks))


def context_heads(heads: int, kv_heads: int, cp: int) -> tuple[int, int]:
    """How many query and KV heads each context-parallel rank attends with. A KV head may be needed on several."""
    queries = -(-heads // cp)
    return queries, queries // math.gcd(queries, heads // kv_heads)


def _deal(items: range, hands: int) -> list[range]:
    return [items[len(items) * hand // hands : len(items) * (hand + 1) // hands] for hand in range(hands)]
