"""Predicts the bytes of activations on one rank."""

import math
from itertools import accumulate, cycle, islice

from ..model.spec import Stack
from .layout import LOOPING, Layout
from .workload import Workload, loss_chunk_tokens


class Activations:
    """`counts` are the blocks of each of its stages, and `kinds` those of each stack. A block is their average."""

    def __init__(
        self, work: Workload, layout: Layout, pp_rank: int, counts: tuple[int, ...], kinds: tuple[int, ...]
    ) -> None:
        spec, share, size, blocks = work.spec, work.share(layout), work.itemsize, max(sum(counts), 1)
        last, passes = pp_rank == layout.pp - 1, layout.microbatches_per_round(layout.microbatches(work.batch_size))
        per_value = work.rows(layout) * size  # for each in a row
        hidden = work.row_tokens * spec.dim / layout.tp * per_value  # between blocks, a rank has a share of the tokens

        self.block = self.working = self.block_products = 0.0
        for count, stack in zip(kinds, work.stacks, strict=True):
            saved = _saved_per_row(work, layout, stack, layout.recompute)
            self.block += saved * per_value * count / blocks
            # A block in its backward pass holds all that it needs, and the gradients of its widest layers.
            working = (share.up + share.ffn + 2 * spec.dim + 2 * _scores_per_token(work, layout, stack)) * stack.length
            if layout.recompute == "selective":
                working += (share.ffn + spec.dim) * stack.length
            elif layout.recompute == "full":
                working += _saved_per_row(work, layout, stack, "none") - saved
            self.working = max(self.working, working * per_value * bool(count))
            if layout.defers_weight_gradients:  # which keeps each matrix's input and its output's gradient
                per_token = 2 * (spec.dim + share.q) * (1 + stack.cross) + 2 * (spec.dim + share.kv)
                products = (per_token + share.up + share.ffn) * stack.length + 2 * share.kv * stack.source
                self.block_products += products * per_value * count / blocks
        self.one_pass = self.block * sum(counts) + hidden
        self.in_flight = self.one_pass * max(_blocks_in_flight(layout, pp_rank, counts, passes) / blocks, 1)

        copies, vocabulary = work.table_copies(layout), work.table_rows(layout)
        scored = math.ceil(work.rows(layout) * work.seq_len * work.scored_share) * copies
        chunks = math.ceil(scored / loss_chunk_tokens(vocabulary, spec.dim, size, work.device_type))
        logits = math.ceil(scored / chunks) * vocabulary
        self.head_products = (vocabulary + spec.dim) * scored * size * (last and layout.defers_weight_gradients)
        vectors = (2 / layout.tp + 2 * copies) * spec.dim * work.seq_len * per_value
        self.loss = max(logits * size, self.head_products) + vectors
        # A rank puts off one stage's products for each rank before it.
        self.deferred = (self.block_products * max(counts) + self.head_products) * min(pp_rank, passes - 1)

        self.links = message_buffers(work, layout, pp_rank)


def message_buffers(work: Workload, layout: Layout, pp_rank: int) -> float:
    """A schedule has one for each message that it receives in a round. Looping ones keep those that they send too."""
    ends = 2 * layout.stages // layout.pp - (pp_rank == 0) - (pp_rank == layout.pp - 1)
    passes = layout.microbatches_per_round(layout.microbatches(work.batch_size))
    messages = ends * passes * (1 + (layout.schedule in LOOPING))
    return messages * work.rows(layout) * work.row_tokens * work.spec.dim / layout.tp * work.itemsize


def _saved_per_row(work: Workload, layout: Layout, stack: Stack, recompute: str) -> float:
    """Values of the compute dtype that a block keeps for its backward pass."""
    spec, share = work.spec, work.share(layout)
    own, qkv, on_cpu = spec.dim / layout.tp, share.q + 2 * share.kv, work.device_type == "cpu"
    if recompute == "full":
        return own * stack.length
    if recompute == "selective":
        # With TP, the partial sums for all tokens are kept, the FFN's too. The compiler drops them, but not on gloo.
        partial_sums = layout.tp > 1 and (on_cpu or not work.compile)
        output = spec.dim if partial_sums else own
        saved, cross = own + qkv + share.attending_q + share.up + output * (1 + partial_sums), 2 * share.q + output
        return (saved + cross * stack.cross) * stack.length + 2 * share.kv * stack.source

    # The residual stream and what the norms make of it; what attention reads and writes; the FFN.
    saved = 2 * (own + spec.dim) + 2 * (share.attending_q + share.attending_kv) + share.ffn
    saved += share.up * (spec.activation != "relu") + _scores_per_token(work, layout, stack)
    if spec.qk_norm:
        saved += share.q + share.kv * (1 + (layout.cp > 1))  # the norms' inputs, and V that lies beside them
    if layout.cp > 1:
        saved += share.q  # attention's output, in a second order
    if work.compile and on_cpu:  # see `compile_stage`
        saved -= share.ffn * (spec.activation != "relu") + 2 * spec.dim * (layout.tp == 1)
    if not work.compile:
        saved += share.up - share.ffn + 2 * own * (8 / work.itemsize - 1) * (spec.norm == "rms" and on_cpu)
    cross = own + spec.dim + 2 * share.q + stack.source * on_cpu
    return (saved + cross * stack.cross) * stack.length + (2 * share.kv + spec.dim * (layout.tp > 1)) * stack.source


def _scores_per_token(work: Workload, layout: Layout, stack: Stack) -> int:
    """With relative positions every head's are stored, and on a CPU an encoder's mask is."""
    on_cpu, q = work.device_type == "cpu", work.share(layout).q
    if work.spec.positions != "relative":
        return stack.length * (on_cpu and not stack.causal)
    widening = 4 // work.itemsize if on_cpu else 1  # that kernel works in fp32, on copies of Q, K and V
    return widening * stack.length * q // work.spec.head_dim + (widening - 1) * 3 * q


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
