"""`shardline plan`: will it fit, and which layout is fastest? It needs no data, no weights and no device."""

import json
from typing import Any

from ..conf.schema import Config
from ..model.errors import UserError
from ..parallel.planner import Planner, Prediction
from ..parallel.stages import blocks_per_stage
from ..train.planning import overrides_of, planner_for, why_no_layout

TOKENS_PER_PARAMETER = 20  # the budget, where the config gives none: what Chinchilla found best for its compute
GIB = 2**30
TITLES = [
    *["#", "tp", "pp", "cp", "dp", "zero", "micro", "recompute", "schedule"],
    *["GiB", "weights, grads, optim, acts", "tokens/s", "MFU", "compute, comm, bubble", "time"],
]


def run(config: Config) -> None:
    if config.fine_tuning:
        from ..train.origin import origin_of_training

        config, _ = origin_of_training(config, None)
    planner = planner_for(config)
    gpus = config.cluster.gpus or planner.device.per_machine
    layouts, budget = planner.ranked(gpus), _token_budget(config, planner)
    report = _about_model(planner) | {"predicted": True, "token_budget": budget}
    report["layouts"] = [_about_layout(planner, each, budget) for each in layouts]
    if not layouts:
        report["reason"], report["smallest_cluster"] = why_no_layout(planner, gpus)
    if not config.plan.json:
        print(_model_text(report, planner, gpus), flush=True)
        print(_layouts_text(report, config.plan.top) if layouts else report["reason"], flush=True)

    if config.plan.dry_run:
        if not layouts:
            raise UserError("A dry run needs a layout that fits. To run one regardless, raise cluster.gpu.memory.")
        from ..train.dry_run import dry_run

        report["dry_run"] = dry_run(planner.work, layouts[0].layout, config.plan.real_tensors)
        if not config.plan.json:
            print(_dry_run_text(report["dry_run"], config.plan.real_tensors))
    if config.plan.json:
        print(json.dumps(report), flush=True)


def _token_budget(config: Config, planner: Planner) -> int:
    train, work = config.train, planner.work
    by_steps = (train.steps or 0) * work.step_tokens
    return int(train.tokens or by_steps or TOKENS_PER_PARAMETER * work.spec.parameter_count)


def _about_model(planner: Planner) -> dict[str, Any]:
    work = planner.work
    return {
        "parameters": work.spec.parameter_count,
        "parameters_by_component": work.spec.parameters_by_component,
        "flops_per_token": work.flops_per_token,
        "kv_cache_bytes_per_token": work.spec.cached_values_per_token * work.itemsize,
    }


def _about_layout(planner: Planner, prediction: Prediction, budget: int) -> dict[str, Any]:
    layout, time = prediction.layout, prediction.time
    names = "tp", "pp", "cp", "dp", "zero", "zero_ranks", "micro_batch_size", "recompute", "schedule"
    return {name: getattr(layout, name) for name in names} | {
        "split": blocks_per_stage(planner.work, layout),
        "memory_bytes": round(prediction.memory.total),
        "memory": {part: round(size) for part, size in prediction.memory._asdict().items()},
        "tokens_per_s": prediction.tokens_per_s,
        "mfu": prediction.mfu,
        "step_seconds": time._asdict(),
        "budget_seconds": budget / prediction.tokens_per_s,
        "overrides": overrides_of(layout, planner.hybrid),
    }


def _model_text(report: dict[str, Any], planner: Planner, gpus: int) -> str:
    work, device = planner.work, planner.device
    parts = ", ".join(f"{name} {count:,}" for name, count in report["parameters_by_component"].items())
    return (
        f"{report['parameters']:,} parameters: {parts}\n"
        f"{report['flops_per_token']:.3g} FLOPs to train on a token; "
        f"{report['kv_cache_bytes_per_token']:,} bytes of KV cache per token\n"
        f"{work.batch_size:,} rows of {work.seq_len:,} a step, in {work.precision} with {work.optimizer}, "
        f"on {gpus:,} x {device.name} ({device.memory / GIB:,.0f} GiB, {device.per_machine} to a machine)\n"
    )


def _layouts_text(report: dict[str, Any], top: int) -> str:
    layouts = report["layouts"]
    rows = [TITLES, *(_row(place, each) for place, each in enumerate(layouts[:top], 1))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"Predictions, not measurements. The time is for {report['token_budget']:.3g} tokens.", ""]
    lines += ["  ".join(map(str.rjust, row, widths)) for row in rows]
    lines += [f"and {len(layouts) - top} slower ones: plan.top shows more."] * (len(layouts) > top)
    lines += [
        "",
        "Overrides:",
        *(f"{place:3}  {' '.join(each['overrides'])}" for place, each in enumerate(layouts[:top], 1)),
    ]
    return "\n".join(lines)


def _row(place: int, layout: dict[str, Any]) -> list[str]:
    seconds = layout["step_seconds"].values()
    return [
        *map(str, (place, layout["tp"], layout["pp"], layout["cp"], layout["dp"])),
        "/".join(str(layout[key]) for key in ("zero", "zero_ranks") if layout[key] is not None),
        *map(str, (layout["micro_batch_size"], layout["recompute"], layout["schedule"] if layout["pp"] > 1 else "-")),
        _gib(layout["memory_bytes"]),
        " + ".join(map(_gib, layout["memory"].values())),
        f"{layout['tokens_per_s']:,.0f}",
        f"{layout['mfu']:.1%}",
        " / ".join(f"{part / sum(seconds):3.0%}" for part in seconds),
        _duration(layout["budget_seconds"]),
    ]


def _dry_run_text(stages: list[dict[str, Any]], real: bool) -> str:
    lines = [f"\nDry run of layout 1, with {'real' if real else 'fake'} tensors and no communication:"]
    for rank, stage in enumerate(stages):
        took = f", {stage['seconds']:.3g} s a step" if real else ""
        peak, predicted = _gib(stage["peak_bytes"]), _gib(stage["predicted_bytes"])
        lines.append(f"  pipeline rank {rank}: peak {peak} GiB, predicted {predicted}{took}")
    return "\n".join(lines)


def _gib(size: float) -> str:
    return f"{size / GIB:4.{1 if size >= GIB else 2 if size >= GIB / 10 else 3}f}"


def _duration(seconds: float) -> str:
    unit, length = next(
        (each for each in (("days", 86400), ("h", 3600), ("min", 60)) if seconds >= 2 * each[1]), ("s", 1)
    )
    return f"{seconds / length:,.1f} {unit}"
