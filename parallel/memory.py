"""Predicts the peak of a rank's tensor memory, from what is alive at each moment at which the peak may fall."""

import math
from collections.abc import Iterator
from itertools import accumulate, cycle, islice
from typing import NamedTuple

from .layout import LOOPING, Layout, blocks_per_stage
from .workload import Workload, loss_chunk_tokens

USABLE_MEMORY = 0.85  # the rest goes to fragmentation and to the libraries' own buffers
MUON_ROUND_ENTRIES = {"cpu": 2**20, "cuda": 2**27}  # per rank: enough to fill the device, and no more memory than that


class Memory(NamedTuple):
    """Bytes. The buffers of a collective count as what they carry."""

    weights: float
    gradients: float
    optimizer: float
    activations: float

    @property
    def total(self) -> float:
        return sum(self)


def estimate_memory(work: Workload, layout: Layout) -> Memory:
    """On the fullest rank. Ranks later in a pipeline hold fewer microbatches, so only a few can be that."""
    counts = blocks_per_stage(work.spec, work.seq_len, layout)
    blocks = [sum(counts[rank :: layout.pp]) for rank in range(layout.pp)]
    ranks = {0, blocks.index(max(blocks)), max(layout.pp - 2, 0), layout.pp - 1}
    return max((rank_memory(work, layout, rank) for rank in ranks), key=sum)


def rank_memory(work: Workload, layout: Layout, pp_rank: int) -> Memory:
    return max(_moments(work, layout, pp_rank), key=sum)


def _moments(work: Workload, layout: Layout, pp_rank: int) -> Iterator[Memory]:
    spec, share, size, shards = work.spec, work.share(layout), work.itemsize, layout.dp_shard
    counts = blocks_per_stage(spec, work.seq_len, layout)[pp_rank :: layout.pp]
    first, last, fsdp = pp_rank == 0, pp_rank == layout.pp - 1, work.uses_fsdp(layout)
    passes = layout.microbatches(work.batch_size)

    # Entries.
    table, matrices = share.vocabulary * spec.dim, sum(counts) * share.block
    tables = table * (1 if first and last and spec.tie_embeddings else first + last)
    at_root = first and last and (spec.tie_embeddings or tables < layout.unit_entries)  # see `shard_data`
    entries = matrices + tables + spec.position_weights * first
    unit = share.block * min(max(counts), max(math.ceil(layout.unit_entries / share.block), 1))

    # Bytes.
    masters = 4 * entries / shards
    moments = (8 * entries - 4 * matrices * (work.optimizer == "muon")) / shards
    freeing, each_pass = fsdp and layout.zero == 3, fsdp and layout.zero >= 2
    gathered = size * fsdp * (tables * at_root if freeing else entries)
    earlier = 0 if passes == 1 else masters if each_pass else 4 * entries  # the gradients of the passes before
    fresh = 4 * (passes == 1 or each_pass)  # per entry, for a gradient that is not among those
    # FSDP copies a gradient in order to reduce it, and keeps the copy until the next reduction, even of the next pass.
    copy = 4 * ((tables if at_root else table) if first else unit) * (each_pass and passes > 1)
    copies = 2 if layout.copies > shards == 1 else 1
    rows = _Activations(work, layout, pp_rank, counts)

    def at(weights: float, gradients: float, activations: float) -> Memory:
        return Memory(masters + weights, gradients, moments, activations + rows.links)

    for final in (False, True) if passes > 1 else (True,):
        reducing, held = each_pass or (fsdp and final), rows.one_pass if final else rows.in_flight
        waiting, head = rows.deferred, fresh * table * last
        if last:
            # The buffer of the last gather stays until the forward pass ends.
            fetched = size * table * (not at_root) * (freeing + (shards > 1 and (freeing or passes == 1)))
            yield at(gathered + fetched, earlier + head + copy, held + waiting + rows.loss + rows.head_product)
            early = head * (rows.loss_chunks > 1)
            yield at(gathered + fetched, earlier + early + copy, held + waiting + rows.loss + rows.exponentials)
        if last and reducing and not at_root:
            kept = gathered - size * table * (final and not freeing)
            yield at(kept, earlier + head + 4 * table, held + waiting)
            head += 4 * table / shards * (earlier != masters)
        if matrices:
            fetched = size * unit * freeing * (2 + (shards > 1))
            new = 0 if layout.defers_weight_gradients else size * (unit if fsdp else share.block)
            yield at(gathered + fetched, earlier + head + new + copy * (not last), held + waiting + rows.working)
            yield at(
                gathered + fetched, earlier + head + new + 4 * unit * reducing * copies, held + waiting - rows.block
            )
            held -= rows.one_pass
            grown = max(earlier, 4 * (entries - tables * at_root) / (shards if reducing else 1) + head * at_root)
            yield at(
                gathered * (not final), grown + new + 4 * unit * reducing * copies, held + rows.block + rows.working
            )
        if layout.defers_weight_gradients:
            yield at(
                gathered, max(earlier, fresh * unit) + 4 * unit * reducing * copies, held + waiting + rows.products
            )
        if first:
            own = tables if at_root else table
            rest = max(earlier * each_pass, 4 * (entries - own) / (shards if reducing else 1))
            yield at(gathered * (not final), rest + 4 * own * (1 + reducing * copies), held)

    largest = spec.dim * max(spec.ffn_dim, spec.heads * spec.head_dim)
    whole = min(max(MUON_ROUND_ENTRIES[work.device_type], largest), matrices * layout.tp)
    yield Memory(masters, masters, moments + 5 * size * whole * (work.optimizer == "muon"), rows.links)


class _Activations:
    """Bytes on one rank."""

    def __init__(self, work: Workload, layout: Layout, pp_rank: int, counts: tuple[int, ...]) -> None:
        spec, share, size, tokens = work.spec, work.share(layout), work.itemsize, work.tokens(layout)
        own, last = spec.dim / layout.tp, pp_rank == layout.pp - 1  # between blocks, a rank has a share of the tokens
        hidden, passes = tokens * own * size, layout.microbatches_per_round(layout.microbatches(work.batch_size))
        everything = _saved_per_token(work, layout, "none") * tokens * size

        self.block = _saved_per_token(work, layout, layout.recompute) * tokens * size
        # A block in its backward pass holds all that it needs, and the gradients of its widest layers.
        self.working = everything - self.block + (share.up + share.ffn + 2 * spec.dim) * tokens * size
        self.one_pass = self.block * sum(counts) + hidden
        self.in_flight = (self.block + hidden / max(*counts, 1)) * _blocks_in_flight(layout, pp_rank, counts, passes)

        chunks = math.ceil(tokens / loss_chunk_tokens(share.vocabulary, spec.dim, size, work.device_type))
        logits = math.ceil(tokens / chunks) * share.vocabulary
        on_cpu = work.device_type == "cpu"
        self.loss, self.loss_chunks = logits * size + hidden * (2 + 2 * layout.tp), chunks
        self.exponentials = 8 * logits * (on_cpu and not work.compile)  # other kernels work in place
        self.head_product = share.vocabulary * spec.dim * size * (on_cpu and size < 4)  # a GPU adds it up as it goes

        self.products = self.deferred = 0.0
        if layout.defers_weight_gradients:
            per_block = 4 * spec.dim + 2 * share.q + 2 * share.kv + share.up + share.ffn
            head = (share.vocabulary + spec.dim) * last * tokens * size
            self.products = per_block * max(counts) * tokens * size + head
            self.deferred = self.products * min(pp_rank, passes - 1)
            self.loss += head - logits * size * last

        # A schedule has a buffer for each message that it receives in a round. Looping ones keep those they send too.
        ends = 2 * len(counts) - (pp_rank == 0) - last
        self.links = ends * passes * hidden * (2 if layout.schedule in LOOPING else 1)


def _saved_per_token(work: Workload, layout: Layout, recompute: str) -> float:
    """Values of the compute dtype that a block keeps for its backward pass."""
    spec, share = work.spec, work.share(layout)
    own, qkv = spec.dim / layout.tp, share.q + 2 * share.kv
    if recompute == "full":
        return own
    if recompute == "selective":
        return own + qkv + share.attending_q + share.up + (spec.dim if layout.tp > 1 else own)
    # The residual stream and what the norms make of it; what attention reads and writes; the FFN.
    saved = (
        2 * own + 2 * spec.dim + share.attending_q + 2 * share.attending_kv + share.attending_q + share.up + share.ffn
    )
    if spec.positions == "rope" and layout.cp == 1:
        saved += share.q + share.kv  # V keeps the unrotated Q and K alive
    if layout.cp > 1 or (work.device_type == "cpu" and (share.kv > spec.head_dim or not work.compile)):
        saved += share.q  # attention's output, in a second order
    if not work.compile:
        saved += share.ffn * (spec.activation == "swiglu")
        saved += 2 * own * (8 / work.itemsize - 1) * (spec.norm == "rms" and work.device_type == "cpu")
    return saved


def _blocks_in_flight(layout: Layout, pp_rank: int, counts: tuple[int, ...], passes: int) -> int:
    """The most blocks, over all microbatches, that have run forward and not yet backward."""
    if layout.pp == 1 or layout.schedule == "gpipe":
        return sum(counts) * (passes if layout.pp > 1 else 1)
    behind = (layout.pp - 1 - pp_rank) * (2 if layout.schedule == "interleaved" else 1)
    ahead = min((len(counts) - 1) * layout.pp + behind + 1, passes * len(counts))
    turn = [count for count in counts for _ in range(layout.pp)]  # a stage takes pp microbatches at a time
    forwards = list(accumulate(islice(cycle(turn), min(ahead + len(turn), passes * len(counts)))))
    return max(
        done - undone for done, undone in zip(forwards[ahead - 1 :], accumulate(turn[::-1], initial=0), strict=False)
    )
