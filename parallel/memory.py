"""Predicts the peak of a rank's tensor memory, from what is alive at each moment at which the peak may fall."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .activations import Activations
from .layout import Layout, blocks_per_stage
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
    """On the fullest rank. Ranks later in a pipeline hold fewer microbatches, so only a few can be that."""
    counts = blocks_per_stage(work.spec, work.seq_len, layout)
    blocks = [sum(counts[rank :: layout.pp]) for rank in range(layout.pp)]
    ranks = {0, blocks.index(max(blocks)), max(layout.pp - 2, 0), layout.pp - 1}
    return max((rank_memory(work, layout, rank) for rank in ranks), key=sum)


def rank_memory(work: Workload, layout: Layout, pp_rank: int) -> Memory:
    return max(_Rank(work, layout, pp_rank).moments(), key=sum)


class _Pass(NamedTuple):
    """A microbatch's backward pass."""

    held: float  # bytes of activations as it begins, its own included
    earlier: bool  # other passes have left gradients
    final: bool


class _Rank:
    def __init__(self, work: Workload, layout: Layout, pp_rank: int) -> None:
        spec, share = work.spec, work.share(layout)
        counts = blocks_per_stage(spec, work.seq_len, layout)[pp_rank :: layout.pp]
        self.work, self.layout, self.size, self.shards = work, layout, work.itemsize, layout.dp_shard
        self.first, self.last, self.fsdp = pp_rank == 0, pp_rank == layout.pp - 1, work.uses_fsdp(layout)
        self.rows = Activations(work, layout, pp_rank, counts)
        # From here on, sizes are in entries. See `shard_data` for the units.
        self.blocks, self.block, self.table = sum(counts), share.block, share.vocabulary * spec.dim
        self.ffn = (share.up + share.ffn) * spec.dim
        tables = self.table * (1 if layout.pp == 1 and spec.tie_embeddings else self.first + self.last)
        self.root = tables * (layout.pp == 1 and (spec.tie_embeddings or tables < layout.unit_entries))
        self.unit_blocks = min(max(counts), max(math.ceil(layout.unit_entries / share.block), 1))
        self.entries = self.blocks * self.block + tables + spec.position_weights * self.first
        self.masters = 4 * self.entries / self.shards
        self.state = 2 * self.masters - 4 * self.blocks * self.block / self.shards * (work.optimizer == "muon")
        self.freeing, self.each_pass = self.fsdp and layout.zero == 3, self.fsdp and layout.zero >= 2

    def moments(self) -> Iterator[Memory]:
        rows, passes, work = self.rows, self.layout.microbatches(self.work.batch_size), self.work
        backwards = [_Pass(rows.one_pass, earlier=passes > 1, final=True)]
        if passes > 1 and rows.in_flight >= passes * rows.one_pass:  # all forward passes come first
            backwards += [_Pass(rows.in_flight, False, False), _Pass(rows.in_flight - rows.one_pass, True, False)]
        elif passes > 1:
            backwards.append(_Pass(rows.in_flight, earlier=True, final=False))
        for backward in backwards:
            for weights, gradients, activations in self._walk(backward):
                yield Memory(self.masters + weights, gradients, self.state, activations + rows.links)

        largest = max(map(math.prod, work.spec.block_matrices))
        whole = min(max(MUON_ROUND_ENTRIES[work.device_type], largest), self.blocks * self.block * self.layout.tp)
        yield Memory(
            self.masters, self.masters, self.state + 5 * self.size * whole * (work.optimizer == "muon"), rows.links
        )

    def _walk(self, backward: _Pass) -> Iterator[tuple[float, float, float]]:
        """Bytes of gathered weights, gradients and activations, from the loss back to the embedding."""
        rows, size, shards, freeing, table = self.rows, self.size, self.shards, self.freeing, self.table
        reducing = self.each_pass or (self.fsdp and backward.final)
        releasing = size * (self.fsdp and backward.final and not freeing)
        # Bytes per entry of a gradient: before this pass, more while it is being made, and more once it is done.
        before = backward.earlier * (4 / shards if self.each_pass else 4)
        fresh, gain = 4 * (self.each_pass or not backward.earlier), (4 / shards if reducing else 4) - before
        # FSDP copies a gradient in order to reduce it, and keeps the copy until its next reduction, in any pass.
        copying = 4 * reducing * (2 if self.layout.copies > shards == 1 else 1)
        reduced_last = (self.root or table) if self.first else self.unit_blocks * self.block
        copy = 4 * reduced_last * (self.each_pass and backward.earlier)
        weights = size * self.fsdp * (self.root if freeing else self.entries)
        gradients, held = before * self.entries, backward.held + rows.deferred
        whole_units, left_over = divmod(self.blocks, self.unit_blocks or 1)

        if self.last:
            own, head = table * (not self.root), fresh * table
            # The buffer of the last gather stays until the forward pass ends.
            fetched = size * own * (freeing + (shards > 1 and (freeing or not backward.earlier)))
            begun = rows.loss_chunks > 1 or backward.held > rows.one_pass
            yield weights + fetched, gradients + copy + head, held + rows.loss + rows.head_product
            yield weights + fetched, gradients + copy + head * begun, held + rows.loss + rows.exponentials
            weights -= releasing * own
            yield weights, gradients + head + copying * own, held + rows.head_products
            gradients += gain * table if own else head
            copy = 4 * own * reducing * bool(left_over)  # otherwise the final norm is a unit, and comes between

        units, deferring = [left_over] * bool(left_over) + [self.unit_blocks] * whole_units, bool(rows.block_products)
        made = size * (not deferring)  # by autograd, for each entry of a block
        kept, freed = made * (fresh > 0 or size < 4), rows.block - rows.block_products
        for index in {0, min(1, len(units) - 1), len(units) - 1} if units else ():
            done, count = sum(units[:index]), units[index]
            unit, following = count * self.block, sum(units[index + 1 : index + 2]) * self.block
            gathered = weights - releasing * done * self.block + size * following * (freeing and shards > 1)
            so_far = gradients + gain * done * self.block
            copy = 4 * units[index - 1] * self.block * reducing if index else copy
            for within in {0, count - 1}:
                new, left = kept * within * self.block + made * self.ffn, held - (done + within) * freed
                yield gathered + size * unit * freeing, so_far + copy + new, left + rows.working
            left = held - (done + count) * rows.block - deferring * (self.blocks - done - count) * freed
            yield gathered - releasing * unit, so_far + max(kept, fresh * deferring) * unit + copying * unit, left

        if self.first:
            entries, own = self.blocks * self.block, self.root or table
            made = fresh * table * (not (self.root and self.work.spec.tie_embeddings))
            gradients += gain * entries + made + copying * own
            yield weights - releasing * (entries + own), gradients, held - rows.one_pass
