"""Predicts the peak of a rank's tensor memory, from what is alive at each moment at which the peak may fall."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .activations import Activations
from .layout import Layout
from .stages import blocks_by_stack, blocks_per_stage
from .workload import Workload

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
    """On the fullest rank. Of those between the ends that have the same blocks, only the first or last can be that."""
    kinds = blocks_by_stack(work, layout)
    middle, ranks = kinds[1:-1], {0, layout.pp - 1}
    for each in set(middle):
        ranks |= {1 + middle.index(each), len(middle) - middle[::-1].index(each)}
    return max((each for rank in ranks for each in _Rank(work, layout, rank, kinds[rank]).moments()), key=sum)


def rank_memory(work: Workload, layout: Layout, pp_rank: int) -> Memory:
    return max(_Rank(work, layout, pp_rank, blocks_by_stack(work, layout)[pp_rank]).moments(), key=sum)


class _Pass(NamedTuple):
    """A microbatch's backward pass."""

    held: float  # bytes of activations as it begins, its own included
    earlier: bool  # other passes have left gradients
    final: bool


class _Rank:
    def __init__(self, work: Workload, layout: Layout, pp_rank: int, kinds: tuple[int, ...]) -> None:
        spec, share = work.spec, work.share(layout)
        counts = blocks_per_stage(work, layout)[pp_rank :: layout.pp]
        self.work, self.layout, self.size, self.shards = work, layout, work.itemsize, layout.dp_shard
        self.first, self.last, self.fsdp = pp_rank == 0, pp_rank == layout.pp - 1, work.uses_fsdp(layout)
        self.rows = Activations(work, layout, pp_rank, counts, kinds)
        # From here on, sizes are in entries. See `shard_data` for the units.
        table, spread = work.table_rows(layout) * spec.dim, work.spreads_vocabulary(layout)
        self.blocks, self.table = sum(counts), table * (not spread)
        self.spread_tables = table * spread * work.tables(self.first, self.last)  # these belong to no unit
        self.block = work.block_entries(layout, kinds) / max(self.blocks, 1)
        self.ffn = share.feed_forward
        tables = self.table * work.tables(self.first, self.last)
        self.in_root = tables * (layout.pp == 1 and (spec.tie_embeddings or tables < layout.unit_entries))
        self.unit_blocks = min(max(counts), max(math.ceil(layout.unit_entries / (self.block or 1)) * self.fsdp, 1))
        self.entries = self.blocks * self.block + tables + spec.input_weights * self.first
        self.masters = 4 * (self.entries / self.shards + self.spread_tables)
        # Bytes of weights in half precision that FSDP does not gather. The embedding needs none.
        rounded = table * self.last * (spread or not self.fsdp) + (self.entries - tables) * (not self.fsdp)
        self.rounded = rounded * self.size * (self.size < 4)
        self.state = 2 * self.masters - 4 * self.blocks * self.block / self.shards * (work.optimizer == "muon")
        self.state += (self.masters + self.state) * work.holds_snapshot
        self.waiting = table * (self.first and work.embedding_waits(layout))  # with no gradient before the end
        self.freeing, self.each_pass = self.fsdp and layout.zero == 3, self.fsdp and layout.zero >= 2

    def moments(self) -> Iterator[Memory]:
        rows, passes, work = self.rows, self.layout.microbatches(self.work.batch_size), self.work
        backwards = [_Pass(rows.one_pass, earlier=passes > 1, final=True)]
        if passes > 1 and rows.in_flight >= passes * rows.one_pass:  # all forward passes come first
            backwards += [_Pass(rows.in_flight, False, False), _Pass(rows.in_flight - rows.one_pass, True, False)]
        elif passes > 1:
            backwards.append(_Pass(rows.in_flight, earlier=True, final=False))
        for backward in backwards:
            for weights, gradients, activations in _Walk(self, backward).moments():
                yield Memory(self.masters + self.rounded + weights, gradients, self.state, activations + rows.links)

        largest = max(map(math.prod, work.spec.block_matrices()))
        whole = min(max(MUON_ROUND_ENTRIES[work.device_type], largest), self.blocks * self.block * self.layout.tp)
        state = self.state + 5 * self.size * whole * (work.optimizer == "muon")
        yield Memory(self.masters + self.rounded, self.masters, state, rows.links)


type Moment = tuple[float, float, float]  # bytes of gathered weights, gradients and activations


class _Walk:
    """Follows one backward pass from the loss to the embedding, and keeps count of what is alive."""

    def __init__(self, rank: _Rank, backward: _Pass) -> None:
        self.rank, self.backward, self.rows = rank, backward, rank.rows
        self.reducing = rank.each_pass or (rank.fsdp and backward.final)

        # Bytes for each entry of a parameter.
        found = backward.earlier * (4 / rank.shards if rank.each_pass else 4)  # its gradient, before this pass
        self.fresh = 4 if rank.each_pass or not backward.earlier else 0  # a whole gradient that must be made for it
        self.gain = (4 / rank.shards if self.reducing else 4) - found  # what its gradient has grown by when it is done
        self.copying = 4 * self.reducing * (2 if rank.layout.copies > rank.shards == 1 else 1)  # while it is reduced
        self.released = rank.size * (rank.fsdp and backward.final and not rank.freeing)  # its gathered weight, then

        # Bytes that are alive. FSDP keeps the copy from its last reduction until the next, even of another pass.
        self.weights = rank.size * rank.fsdp * (rank.in_root if rank.freeing else rank.entries)
        read_rows = rank.work.table_tokens(rank.layout) * rank.work.spec.dim * rank.size * bool(rank.waiting)
        self.gradients = found * rank.entries + 4 * rank.spread_tables + read_rows * backward.earlier
        self.gradients -= rank.waiting * (4 if rank.spread_tables else found)
        self.activations = backward.held + rank.rows.deferred
        reduced_last = (rank.in_root or rank.table) if rank.first else rank.unit_blocks * rank.block
        self.copy = 4 * reduced_last * (rank.each_pass and backward.earlier)

    def moments(self) -> Iterator[Moment]:
        if self.rank.last:
            yield from self._head()
        if self.rank.blocks:
            yield from self._blocks()
        if self.rank.first:
            yield self._embedding()

    def _head(self) -> Iterator[Moment]:
        rank, rows, unit = self.rank, self.rows, 0 if self.rank.in_root else self.rank.table
        gather_buffer = rank.shards > 1 and (rank.freeing or not self.backward.earlier)  # stays until the forward ends
        weights, gradient = self.weights + rank.size * unit * (rank.freeing + gather_buffer), self.fresh * rank.table
        yield weights, self.gradients + self.copy + gradient, self.activations + rows.loss

        self.weights -= self.released * unit
        yield self.weights, self.gradients + gradient + self.copying * unit, self.activations + rows.head_products
        self.gradients += self.gain * unit if unit else gradient
        norm_comes_between = rank.blocks % (rank.unit_blocks or 1) == 0  # as a unit of its own
        self.copy = 0 if norm_comes_between else 4 * unit * self.reducing

    def _blocks(self) -> Iterator[Moment]:
        """Memory changes evenly from unit to unit, so only the first two and the last are looked at."""
        rank, rows, deferring = self.rank, self.rows, bool(self.rows.block_products)
        whole_units, left_over = divmod(rank.blocks, rank.unit_blocks)
        units = [left_over] * bool(left_over) + [rank.unit_blocks] * whole_units
        by_autograd = 0 if deferring else rank.size  # bytes per entry, when a gradient is made
        until_reduced = by_autograd if self.fresh or rank.size < 4 else 0  # or it is added to the earlier one at once
        freed = rows.block - rows.block_products

        for index in {0, min(1, len(units) - 1), len(units) - 1}:
            done, count = sum(units[:index]), units[index]
            entries, following = count * rank.block, sum(units[index + 1 : index + 2]) * rank.block
            prefetched = rank.size * following * (rank.freeing and rank.shards > 1)
            weights = self.weights - self.released * done * rank.block + prefetched
            gradients = self.gradients + self.gain * done * rank.block
            copy = 4 * units[index - 1] * rank.block * self.reducing if index else self.copy
            for within in {0, count - 1}:  # in the FFN of the unit's first block, and of its last
                made = until_reduced * within * rank.block + by_autograd * rank.ffn
                activations = self.activations - (done + within) * freed + rows.working
                yield weights + rank.size * entries * rank.freeing, gradients + copy + made, activations

            # The unit is reduced. If gradients were put off, the whole pass has run by now.
            activations = (
                self.activations - (done + count) * rows.block - deferring * (rank.blocks - done - count) * freed
            )
            made = (self.fresh if deferring else until_reduced) * entries
            yield weights - self.released * entries, gradients + made + self.copying * entries, activations
        self.weights -= self.released * rank.blocks * rank.block
        self.gradients += self.gain * rank.blocks * rank.block

    def _embedding(self) -> Moment:
        rank, unit = self.rank, self.rank.in_root or self.rank.table
        made = 0 if rank.in_root and rank.work.spec.tie_embeddings else self.fresh * rank.table
        if rank.waiting:
            made = 4 * rank.waiting * self.backward.final
        gradients = self.gradients + made + self.copying * unit
        return self.weights - self.released * unit, gradients, self.activations - self.rows.one_pass
