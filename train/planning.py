"""From a config to the planner, and from its choice back to settings. With a preset device, this imports no torch."""

from dataclasses import replace
from typing import Any

from ..conf.inherit import stated
from ..conf.schema import AUTO, Config
from ..model.errors import UserError
from ..parallel.layout import Layout
from ..parallel.memory import USABLE_MEMORY
from ..parallel.planner import Planner
from ..parallel.workload import Workload
from .deepspeed_config import DeepSpeedConfig

BYTE_TOKENS = 257


def workload_of(config: Config, precision: str, device_type: str) -> Workload:
    spec, data, train = config.model, config.data, config.train
    return Workload(
        spec,
        data.seq_len,
        train.batch_size,
        precision,
        device_type,
        config.optimizer,
        train.compile,
        source_len=data.source_places if spec.encoder_layers else 0,
        scored_share=1 if spec.causal else data.mask_rate,
        checkpoints=config.checkpoint.enabled,
    )


def planner_for(config: Config, local_ranks: int | None = None) -> Planner:
    """What the user has stated of the layout stays as it is. `local_ranks` share this machine, if that is settled."""
    config = DeepSpeedConfig(config.parallel.deepspeed_config).filling_in(config, config.parallel.dp)
    if config.parallel.offload:
        raise UserError(
            "The planner does not model parallel.offload=true. Plan without it, or choose the layout yourself."
        )
    device, precision = config.cluster.gpu, config.train.precision
    if device.measure:
        from .measure import measured

        device = measured(device, config, local_ranks)
    elif local_ranks:
        device = replace(device, per_machine=local_ranks)
    if precision == AUTO:
        precision = "bf16" if device.bf16_flops else "fp32"
    device.require_complete(precision)
    config.check_rows()
    config = replace(config, model=replace(config.model, vocab_size=_vocabulary(config)))
    return Planner(workload_of(config, precision, device.type), device, _fixed(config), config.parallel.hybrid)


def _vocabulary(config: Config) -> int:
    data = config.data
    known = {AUTO: BYTE_TOKENS, "bytes": BYTE_TOKENS, "bpe": data.bpe_size}
    if config.model.vocab_size or data.tokenizer in known:
        return config.model.vocab_size or known[data.tokenizer] + (not config.model.causal)  # and a mask
    from .data.dataset import make_tokenizer

    return make_tokenizer(data, masking=not config.model.causal).size


def _fixed(config: Config) -> dict[str, Any]:
    parallel = config.parallel
    names = {"dp", "zero", "zero_ranks", "engine", "schedule", "recompute"} | {"tp", "pp", "cp"} & stated("parallel")
    values = {name: getattr(parallel, name) for name in names}
    values |= {"split": tuple(parallel.split) or None, "micro_batch_size": config.train.micro_batch_size}
    return {name: value for name, value in values.items() if value is not None}


def chosen_settings(layout: Layout, hybrid: bool = False) -> dict[str, Any]:
    """Those of the section `parallel` that make `layout`."""
    names = ["tp", "pp", "cp", "dp", "zero", "recompute"] + ["schedule"] * (layout.pp > 1)
    shared = {"hybrid": True} if hybrid else {"zero_ranks": layout.zero_ranks} if layout.zero_ranks else {}
    return {name: getattr(layout, name) for name in names} | shared


def overrides_of(layout: Layout, hybrid: bool = False) -> list[str]:
    own = [f"parallel.{name}={str(value).lower()}" for name, value in chosen_settings(layout, hybrid).items()]
    return [*own, f"train.micro_batch_size={layout.micro_batch_size}"]


def with_planned_layout(config: Config, ranks: int | None = None, local_ranks: int | None = None) -> Config:
    """Resolves `parallel=auto`. Without `ranks`, it takes as many of this machine's devices as any layout can use."""
    if not config.parallel.auto:
        return config
    planner = planner_for(config, local_ranks or config.cluster.gpus)
    most = ranks or planner.device.per_machine
    best = next((found[0] for count in range(most, (ranks or 1) - 1, -1) if (found := planner.ranked(count))), None)
    if not best:
        raise UserError(f"parallel=auto: {why_no_layout(planner, most)[0]}")
    parallel = replace(config.parallel, auto=False, **chosen_settings(best.layout, planner.hybrid))
    return replace(
        config, parallel=parallel, train=replace(config.train, micro_batch_size=best.layout.micro_batch_size)
    )


def why_no_layout(planner: Planner, ranks: int) -> tuple[str, int | None]:
    """In words; and, if it is for lack of memory, the smallest cluster on which one fits."""
    if not planner.is_valid(ranks):
        nearest = planner.nearest_valid(ranks)
        advice = f" The nearest smaller cluster that has one is cluster.gpus={nearest}." if nearest else ""
        return f"No layout of {ranks:,} ranks is valid. {_plainest_fault(planner, ranks)}{advice}", None
    memory = f"{USABLE_MEMORY:.0%} of their {planner.device.memory / 2**30:,.3g} GiB"
    cause, fewest = f"No layout on {ranks:,} x {planner.device.name} fits in {memory}.", planner.smallest_cluster()
    if fewest:
        return f"{cause} The smallest cluster on which one fits is cluster.gpus={fewest}.", fewest
    return f"{cause} Nor does one fit on a cluster of any size: lower data.seq_len, or state less of `parallel`.", None


def _plainest_fault(planner: Planner, ranks: int) -> str:
    grids = list(planner.grids(ranks))
    if not grids:
        given = (f"parallel.{name}={planner.fixed[name]}" for name in ("tp", "pp", "cp", "dp") if name in planner.fixed)
        return f"They cannot be arranged with {' x '.join(given)}."
    grid = next((grid for grid in grids if grid.pp == len(grid.split)), grids[0])
    return f"With {grid.degrees}, for one: {planner.fault(grid)}"
