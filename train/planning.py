"""From a config to the planner, and from its choice back to settings. With a preset device, this imports no torch."""

import math
from dataclasses import replace
from typing import Any

from ..conf.inherit import stated
from ..conf.schema import AUTO, Config
from ..model.errors import UserError
from ..parallel.cluster import LOCAL
from ..parallel.layout import Layout
from ..parallel.memory import USABLE_MEMORY
from ..parallel.planner import Planner
from ..parallel.validity import check_layout
from ..parallel.workload import Workload
from .deepspeed_config import DeepSpeedConfig

BYTE_TOKENS = 257


def workload_of(config: Config, precision: str, device_type: str) -> Workload:
    train = config.train
    return Workload(
        config.model, config.data.seq_len, train.batch_size, precision, device_type, config.optimizer, train.compile
    )


def planner_for(config: Config, local_ranks: int | None = None) -> Planner:
    """What the user has stated of the layout stays as it is. `local_ranks` share this machine, if that is settled."""
    config = DeepSpeedConfig(config.parallel.deepspeed_config).filling_in(config)
    device, precision = config.cluster.gpu, config.train.precision
    if device.name == LOCAL:
        from .measure import measured

        device = measured(device, config, local_ranks)
    elif local_ranks:
        device = replace(device, per_machine=local_ranks)
    if precision == AUTO:
        precision = "bf16" if device.bf16_flops else "fp32"
    device.require_complete(precision)
    if config.data.seq_len > (config.model.max_positions or math.inf):
        raise UserError(
            f"data.seq_len={config.data.seq_len} is longer than model.max_positions={config.model.max_positions}."
        )
    config = replace(config, model=replace(config.model, vocab_size=_vocabulary(config)))
    return Planner(workload_of(config, precision, device.type), device, _fixed(config))


def _vocabulary(config: Config) -> int:
    data = config.data
    known = {AUTO: BYTE_TOKENS, "bytes": BYTE_TOKENS, "bpe": data.bpe_size}
    if config.model.vocab_size or data.tokenizer in known:
        return config.model.vocab_size or known[data.tokenizer]
    from .data.dataset import make_tokenizer

    return make_tokenizer(data).size


def _fixed(config: Config) -> dict[str, Any]:
    parallel = config.parallel
    values = {name: getattr(parallel, name) for name in ("dp", "zero", "zero_ranks", "engine", "offload", "recompute")}
    values |= {name: getattr(parallel, name) for name in {"tp", "pp", "cp", "schedule"} & stated("parallel")}
    values |= {"split": tuple(parallel.split) or None, "micro_batch_size": config.train.micro_batch_size}
    return {name: value for name, value in values.items() if value is not None}


def overrides_of(layout: Layout) -> list[str]:
    names = ["tp", "pp", "cp", "dp", "zero", "recompute"] + ["schedule"] * (layout.pp > 1)
    names += ["zero_ranks"] * bool(layout.zero_ranks)
    own = [f"parallel.{name}={getattr(layout, name)}" for name in names]
    return [*own, f"train.micro_batch_size={layout.micro_batch_size}"]


def with_planned_layout(config: Config, ranks: int | None = None, local_ranks: int | None = None) -> Config:
    """Resolves `parallel=auto`. Without `ranks`, it takes as many of this machine's devices as any layout can use."""
    if not config.parallel.auto:
        return config
    planner = planner_for(config, local_ranks or config.cluster.gpus)
    most = ranks or planner.device.per_machine
    best = next((found[0] for count in range(most, (ranks or 1) - 1, -1) if (found := planner.ranked(count))), None)
    if not best:
        raise UserError(f"parallel=auto: {why_nothing_fits(planner, most)}")
    chosen = ("tp", "pp", "cp", "dp", "zero", "zero_ranks", "recompute", "schedule")
    parallel = replace(
        config.parallel, auto=False, hybrid=False, **{name: getattr(best.layout, name) for name in chosen}
    )
    return replace(
        config, parallel=parallel, train=replace(config.train, micro_batch_size=best.layout.micro_batch_size)
    )


def why_nothing_fits(planner: Planner, ranks: int) -> str:
    device = planner.device
    if replace(planner, device=replace(device, memory=1e30)).ranked(ranks):
        memory = f"{USABLE_MEMORY:.0%} of their {device.memory / 2**30:,.0f} GiB"
        cause = f"No layout on {ranks:,} x {device.name} fits in {memory}."
    else:
        cause = f"No layout of {ranks:,} ranks is valid.{_first_fault(planner, ranks)}"
    if fewest := planner.smallest_cluster():
        return f"{cause} The smallest cluster on which one fits is cluster.gpus={fewest}."
    return f"{cause} Nor does one fit on a cluster of any size: lower data.seq_len, or leave more of `parallel` open."


def _first_fault(planner: Planner, ranks: int) -> str:
    plainest = next(planner.grids(ranks), None)
    if not plainest:
        given = " x ".join(
            f"parallel.{name}={planner.fixed[name]}" for name in ("tp", "pp", "cp", "dp") if name in planner.fixed
        )
        return f" They cannot be arranged with {given}."
    try:
        check_layout(plainest, planner.work, planner.device.per_machine)
    except UserError as error:
        return f" For one: {error}"
    return ""
