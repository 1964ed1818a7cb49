"""Predicts the bytes of activations on one rank."""

import math
from itertools import accumulate, cycle, islice

from .layout import LOOPING, Layout
from .workload import Workload, loss_chunk_tokens


class Activations:
    def __init__(self, work: Workload, layout: Layout, pp_rank: int, counts: tuple[int, ...]) -> None:
        spec, share, size, tokens = work.spec, work.share(layout), work.itemsize, work.tokens(layout)
        own, last = spec.dim / layout.tp, pp_rank == layout.pp - 1  # between blocks, a rank has a share of the tokens
        hidden, passes = tokens * own * size, layout.microbatches_per_round(layout.microbatches(work.batch_size))
        everything = _saved_per_token(work, layout, "none") * tokens * size

        self.block = _saved_per_token(work, layout, layout.recompute) * tokens * size
        # A block in its backward pass holds all that it needs, and the gradients of its widest layers.
        again = {"none": 0, "selective": (share.ffn + spec.dim) * tokens * size, "full": everything - self.block}
        self.working = again[layout.recompute] + (share.up + share.ffn + 2 * spec.dim) * tokens * size
        self.one_pass = self.block * sum(counts) + hidden
        self.in_flight = self.one_pass * max(
            _blocks_in_flight(layout, pp_rank, counts, passes) / max(sum(counts), 1), 1
        )

        chunks = math.ceil(tokens / loss_chunk_tokens(share.vocabulary, spec.dim, size, work.device_type))
        logits = math.ceil(tokens / chunks) * share.vocabulary
        on_cpu = work.device_type == "cpu"
        self.loss, self.loss_chunks = logits * size + hidden * (2 + 2 * layout.tp), chunks
        self.exponentials = 8 * logits * (on_cpu and not work.compile)  # other kernels work in place
        self.head_product = share.vocabulary * spec.dim * size * (on_cpu and size < 4)  # a GPU adds it up as it goes

        # A zero-bubble schedule keeps each matrix's input and its output's gradient, for a stage for each rank before.
        deferring = layout.defers_weight_gradients * tokens * size
        self.block_products = (4 * spec.dim + 2 * share.q + 2 * share.kv + share.up + share.ffn) * deferring
        self.head_products = (share.vocabulary + spec.dim) * last * deferring
        self.deferred = (self.block_products * max(counts) + self.head_products) * min(pp_rank, passes - 1)
        self.loss += max(self.head_products - logits * size, 0)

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
