"""Which layouts can run a model, for the trainer and the planner alike. Each refusal names the fix."""

import math

from ..model.errors import UserError, listing
from ..model.spec import ModelSpec, divisors
from .layout import LOOPING, STAGES_PER_RANK, Layout
from .workload import Workload


def micro_batch_sizes(layout: Layout, batch_size: int) -> list[int]:
    """Those that divide a replica's rows into a number of microbatches that the schedule takes."""
    rows = batch_size // layout.dp
    return [size for size in divisors(rows) if layout.can_schedule(rows // size)]


def check_layout(layout: Layout, work: Workload, local_ranks: int) -> None:
    check_degrees(layout, work)
    check_machines(layout, local_ranks)
    check_micro_batch(layout, work.batch_size)
    if work.precision == "fp8":
        _check_fp8(layout, work)


def check_degrees(layout: Layout, work: Workload) -> None:
    """All but the micro-batch."""
    _check_tokens(layout, work.spec, work.seq_len)
    _check_family(layout, work)
    _check_stages(layout, work.spec)
    _check_state(layout, work.optimizer)
    _check_rows(layout, work.batch_size)


def check_machines(layout: Layout, local_ranks: int) -> None:
    if local_ranks < layout.ranks and local_ranks % layout.tp:
        raise UserError(
            f"parallel.tp={layout.tp} would reach across machines, since one has {local_ranks} rank(s), and every "
            f"block would wait for the network. Choose parallel.tp from: {listing(divisors(local_ranks))}."
        )


def _check_tokens(layout: Layout, spec: ModelSpec, seq_len: int) -> None:
    if layout.tp > spec.heads or seq_len % layout.tp:
        raise UserError(
            f"parallel.tp={layout.tp} must be at most model.heads={spec.heads}, and divide data.seq_len={seq_len}. "
            f"Choose parallel.tp from: {listing(tp for tp in divisors(seq_len) if tp <= spec.heads)}."
        )
    if seq_len % (layout.tp * layout.cp):
        raise UserError(
            f"parallel.cp={layout.cp} x parallel.tp={layout.tp} must divide data.seq_len={seq_len}. "
            f"Choose parallel.cp from: {listing(divisors(seq_len // layout.tp))}."
        )


def _check_family(layout: Layout, work: Workload) -> None:
    spec = work.spec
    if layout.cp > 1 and (not spec.is_decoder_only or spec.positions == "relative"):
        raise UserError(f"parallel.cp={layout.cp} takes neither an encoder nor relative positions. Use parallel.tp.")
    if spec.encoder_layers and (layout.tp > spec.kv_heads or work.source_len % layout.tp):
        tps = (tp for tp in divisors(math.gcd(work.seq_len, work.source_len)) if tp <= spec.kv_heads)
        raise UserError(
            f"With an encoder, parallel.tp={layout.tp} must be at most model.kv_heads={spec.kv_heads}, and divide "
            f"data.source_len={work.source_len}. Choose parallel.tp from: {listing(tps)}."
        )


def _check_stages(layout: Layout, spec: ModelSpec) -> None:
    if not layout.split:
        if layout.stages > spec.blocks + 1:
            most = max((spec.blocks + 1) // STAGES_PER_RANK[layout.schedule], 1)
            raise UserError(
                f"parallel.pp={layout.pp} makes {layout.stages} stages, but {spec.blocks} blocks and the head fill at "
                f"most {spec.blocks + 1}. Choose parallel.pp from 1 to {most}."
            )
        return
    given, least = f"parallel.split=[{','.join(map(str, layout.split))}]", layout.pp * STAGES_PER_RANK[layout.schedule]
    looping = layout.schedule in LOOPING and layout.pp > 1
    if not (layout.stages % layout.pp == 0 and layout.stages >= least if looping else layout.stages == layout.pp):
        counts = f"{least}, {least + layout.pp}, ..." if looping else layout.pp
        raise UserError(
            f"{given} has {layout.stages} stage(s). With parallel.pp={layout.pp} and "
            f"parallel.schedule={layout.schedule} it must have {counts}."
        )
    if sum(layout.split) != spec.blocks or min(layout.split) < 0 or 0 in layout.split[1:-1]:
        raise UserError(
            f"{given} must share out the model's {spec.blocks} blocks. Only the first stage and the last may have none."
        )


def _check_state(layout: Layout, optimizer: str) -> None:
    if layout.copies % (layout.zero_ranks or 1):
        raise UserError(
            f"parallel.zero_ranks={layout.zero_ranks} must divide the {layout.copies} rank(s) of parallel.dp x "
            f"parallel.cp. Choose parallel.zero_ranks from: {listing(divisors(layout.copies))}."
        )
    if layout.engine != "deepspeed":
        if layout.offload:
            raise UserError("parallel.offload=true needs parallel.engine=deepspeed.")
        return
    lacking = {
        f"pipeline (parallel.pp={layout.pp})": layout.pp > 1,
        "replicated mode (parallel.zero=0)": layout.zero == 0,
        "hybrid sharding (parallel.hybrid, parallel.zero_ranks)": layout.zero_ranks not in (None, layout.copies),
    }
    for feature in filter(lacking.get, lacking):
        raise UserError(f"parallel.engine=deepspeed has no {feature}. Leave that out, or set parallel.engine=torch.")
    if optimizer == "muon":
        raise UserError(
            "parallel.engine=deepspeed cannot run Muon, which is the default from scratch. Set "
            "parallel.engine=torch, or begin a run with optim=adamw."
        )


def _check_fp8(layout: Layout, work: Workload) -> None:
    spec = work.spec
    sizes = {
        "model.dim": spec.dim,
        "model.head_dim": spec.head_dim,
        "data.seq_len / parallel.cp": work.seq_len / layout.cp,
        "data.source_len": work.source_len,
    }
    for name, size in (sizes | {"model.ffn_dim / parallel.tp": spec.ffn_dim / layout.tp}).items():
        if size % 16:
            raise UserError(f"train.precision=fp8 needs {name} to be a multiple of 16, not {size:g}. Or choose bf16.")


def _check_rows(layout: Layout, batch_size: int) -> None:
    if batch_size % layout.dp:
        below = batch_size - batch_size % layout.dp
        raise UserError(
            f"train.batch_size={batch_size} does not divide among parallel.dp={layout.dp} replicas. "
            f"Choose train.batch_size from: {listing(filter(None, (below, below + layout.dp)))}, ..., "
            f"or parallel.dp from: {listing(divisors(batch_size))}."
        )
    if not micro_batch_sizes(layout, batch_size):
        unit = layout.dp * layout.pp
        other = "1f1b" if batch_size >= unit else "gpipe"
        raise UserError(
            f"train.batch_size={batch_size} cannot be cut into the microbatches that parallel.pp={layout.pp} needs "
            f"with parallel.schedule={layout.schedule}. Choose train.batch_size from: {unit}, {2 * unit}, {3 * unit}, "
            f"..., or set parallel.schedule={other}."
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
