"""Which blocks go to which pipeline stage."""

from itertools import accumulate, pairwise

from .layout import Layout
from .workload import Workload

# In half precision a block's FLOPs take longer than the head's, because of attention and the elementwise kernels.
HALF_PRECISION_BLOCK_COST = 1.2


def split_layers(work: Workload, layout: Layout) -> list[range]:
    return _ranges(blocks_per_stage(work, layout))


def blocks_per_stage(work: Workload, layout: Layout) -> tuple[int, ...]:
    """Unless given, such that the costliest rank is as cheap as can be. The last stage may hold the head alone."""
    if layout.split:
        return layout.split
    cost = 1 if work.precision == "fp32" else HALF_PRECISION_BLOCK_COST
    costs = [round(cost * work.block_flops(stack)) for stack in work.stacks for _ in range(stack.blocks)]
    block, counts = sum(costs) // len(costs), [1] * (layout.stages - 1) + [0]
    by_stage = [block] * (layout.stages - 1) + [work.head_flops]
    by_rank = [sum(by_stage[rank :: layout.pp]) for rank in range(layout.pp)]
    for _ in range(len(costs) - sum(counts)):
        # Ties go to later stages, which keep fewer microbatches in memory.
        rank = min(reversed(range(layout.pp)), key=by_rank.__getitem__)
        stage = min(reversed(layout.stages_of(rank)), key=by_stage.__getitem__)
        counts[stage] += 1
        by_stage[stage] += block
        by_rank[rank] += block
    return tuple(counts) if len(work.stacks) == 1 else _evened_out(tuple(counts), costs, work.head_flops, layout.pp)


def blocks_by_stack(work: Workload, layout: Layout) -> list[tuple[int, ...]]:
    """For each pipeline rank, how many it has of each stack's blocks."""
    counts = blocks_per_stage(work, layout)
    if not (boundary := work.spec.encoder_layers):
        return [(sum(counts[rank :: layout.pp]),) for rank in range(layout.pp)]
    early = [len(range(layers.start, min(layers.stop, boundary))) for layers in _ranges(counts)]
    by_rank = ((sum(early[rank :: layout.pp]), sum(counts[rank :: layout.pp])) for rank in range(layout.pp))
    return [(encoder, both - encoder) for encoder, both in by_rank]


def describe(work: Workload, layout: Layout) -> str:
    """Each setting that has an effect."""
    words = [f"tp={layout.tp} pp={layout.pp}", *[f"cp={layout.cp}"] * (layout.cp > 1)]
    words += [f"dp={layout.dp} zero={layout.zero}", *[f"zero_ranks={layout.zero_ranks}"] * bool(layout.zero_ranks)]
    words += [f"engine={layout.engine}"] * (layout.engine != "torch") + ["offload=true"] * layout.offload
    words.append(f"micro_batch_size={layout.micro_batch_size} recompute={layout.recompute}")
    if layout.pp > 1:
        words.append(f"schedule={layout.schedule} split=[{','.join(map(str, blocks_per_stage(work, layout)))}]")
    return " ".join(words)


def _ranges(counts: tuple[int, ...]) -> list[range]:
    return [range(*bounds) for bounds in pairwise(accumulate(counts, initial=0))]


def _evened_out(counts: tuple[int, ...], costs: list[int], head: int, ranks: int) -> tuple[int, ...]:
    """Blocks of unequal cost were dealt as equals. Moves one at a time to another stage, as long as that helps."""

    def loads(counts: tuple[int, ...]) -> list[int]:
        by_stage = [sum(costs[layers.start : layers.stop]) for layers in _ranges(counts)]
        by_stage[-1] += head
        return sorted((sum(by_stage[rank::ranks]) for rank in range(ranks)), reverse=True)

    while True:
        stages = range(len(counts))
        givers = [stage for stage in stages if counts[stage] > (stage < len(counts) - 1)]
        moved = (tuple(counts[n] - (n == giver) + (n == taker) for n in stages) for giver in givers for taker in stages)
        if (best := min([counts, *moved], key=loads)) == counts:
            return counts
        counts = best
