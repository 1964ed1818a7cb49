"""The planner's predictions beside real runs, dry runs and published runs."""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import machine
from .job import add_shared_arguments
from .scaling import MIB, Bench
from .shapes import SHAPES, Layout, Shape

SMALL = Shape(dim=384, layers=6, heads=6, kv_heads=2, ffn_dim=1024, vocab_size=8192, seq_len=256, rows=8)
TIED = replace(SMALL, dim=256, heads=4, kv_heads=4, vocab_size=32000, tied=True, seq_len=128)
GPT2 = replace(SMALL, preset="gpt2", layers=4, kv_heads=6, ffn_dim=1536, tied=True, seq_len=512, rows=4)
WORDY = replace(SMALL, vocab_size=24000)  # its copies split the tables
LONG = replace(SHAPES["long"], seq_len=1024)
# Shape, degrees, micro-batch, zero, recomputation, and other overrides.
MEMORY_RUNS = [
    (SMALL, Layout(), 8, 1, "none", ""),
    (SMALL, Layout(), 2, 1, "full", "optim=muon"),
    (SMALL, Layout(dp=2), 2, 1, "none", ""),
    (SMALL, Layout(dp=4), 2, 3, "none", "optim=muon"),
    (SMALL, Layout(pp=2), 2, 1, "none", "parallel.schedule=gpipe"),
    (SMALL, Layout(pp=2, dp=2), 2, 2, "none", "parallel.schedule=zero_bubble"),
    (SMALL, Layout(tp=2, pp=2), 1, 1, "none", "parallel.schedule=interleaved train.compile=false"),
    (TIED, Layout(dp=2), 2, 0, "none", ""),
    (TIED, Layout(dp=2), 2, 2, "none", "train.compile=false"),
    (TIED, Layout(pp=3), 2, 1, "none", "optim=muon parallel.schedule=1f1b"),
    (GPT2, Layout(tp=2), 4, 1, "none", ""),
    (GPT2, Layout(dp=2), 1, 3, "full", "train.compile=false"),
    (LONG, Layout(), 4, 1, "none", "parallel.cp=2"),
    (LONG, Layout(), 4, 1, "selective", ""),
    (LONG, Layout(tp=2), 4, 1, "selective", ""),
    (replace(SMALL, seq_len=32), Layout(dp=2), 2, 1, "none", "train.precision=bf16 train.compile=false"),
    (WORDY, Layout(dp=2), 4, 1, "none", ""),
    (WORDY, Layout(pp=2, dp=2), 1, 1, "none", "optim=muon parallel.schedule=zero_bubble"),
]
DRY_RUNS = [
    "model=llama3_8b cluster.gpus=8 data.seq_len=8192 train.batch_size=64",
    "model=llama2_70b cluster.gpus=64 data.seq_len=4096 train.batch_size=1024",
    "model=llama2_70b cluster.gpus=64 data.seq_len=4096 train.batch_size=1024 parallel.dp=64",
]
# None of these has been used to set a constant of the speed model.
CHOICE_SHAPES = {
    "deep": Shape(dim=160, layers=16, heads=4, kv_heads=2, ffn_dim=448, vocab_size=2048, seq_len=192, rows=4),
    "wide": Shape(dim=640, layers=4, heads=10, kv_heads=5, ffn_dim=1792, vocab_size=4096, seq_len=96, rows=2),
    "long": Shape(dim=192, layers=3, heads=6, kv_heads=3, ffn_dim=512, vocab_size=20000, seq_len=768, rows=2),
}
GELU = "model=gpt2 model.dim=4096 model.heads=32 model.ffn_dim=16384"
# What is measured, the published value, and that run's settings.
PUBLISHED = {
    "Llama 3.1 8B, torchtitan": (
        "tokens/s/GPU",
        6667,
        "model=llama3_8b cluster.gpus=8 data.seq_len=8192 train.batch_size=16 parallel.dp=8 parallel.zero=3 "
        "parallel.recompute=selective train.micro_batch_size=2",
    ),
    "MPT-7B, llm-foundry": (
        "tokens/s/GPU",
        10643,
        f"{GELU} model.layers=32 model.vocab_size=50368 model.bias=false model.max_positions=2048 cluster.gpus=8 "
        "data.seq_len=2048 train.batch_size=48 parallel.dp=8 parallel.zero=3 parallel.recompute=none "
        "train.micro_batch_size=6",
    ),
    "GPT 7.1B, Megatron-LM": (
        "MFU",
        0.47,
        f"{GELU} model.layers=30 model.vocab_size=131072 model.tie_embeddings=false model.max_positions=4096 "
        "cluster.gpus=96 data.seq_len=4096 train.batch_size=192 parallel.tp=2 parallel.dp=48 parallel.zero=1 "
        "parallel.recompute=none",
    ),
}
ANY_MEMORY = "cluster.gpu.memory=1e15"


def plan(*overrides: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "shardline.launch", "plan", *overrides, "plan.json=true"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def settings_of(shape: Shape) -> list[str]:
    settings = [f"model.{key}={getattr(shape, key)}" for key in ("dim", "layers", "heads", "kv_heads", "ffn_dim")]
    settings += [f"model.vocab_size={shape.vocab_size}", f"model.tie_embeddings={shape.tied}"]
    return [f"model={shape.preset}", *settings, f"data.seq_len={shape.seq_len}", f"train.batch_size={shape.rows}"]


def memory(bench: Bench) -> None:
    print("Peak tensor MiB on the fullest rank: measured, predicted")
    for shape, layout, size, zero, recompute, others in MEMORY_RUNS:
        options = [f"train.micro_batch_size={size}", f"parallel.zero={zero}", f"parallel.recompute={recompute}"]
        options += others.split()
        measured = bench.run(shape, layout, 3, *options).tensor_bytes
        ranks = layout.ranks * (2 if "parallel.cp=2" in options else 1)
        degrees = [f"parallel.{name}={getattr(layout, name)}" for name in ("tp", "pp", "dp")]
        machine = f"train.device={bench.args.device}", f"train.precision={bench.args.precision}"
        as_benchmarked = "optim=adamw", "checkpoint.enabled=false"
        bf16 = "cluster.gpu.bf16_flops=1e9"  # a CPU without it emulates it, in the same memory
        cluster = f"cluster.gpus={ranks}", f"cluster.gpu.per_machine={ranks}", bf16
        predicted = plan(*settings_of(shape), *as_benchmarked, *machine, *cluster, *degrees, *options)
        predicted = predicted["layouts"][0]["memory_bytes"]
        label = f"dim {shape.dim} x {shape.layers}, tp{layout.tp} pp{layout.pp} dp{layout.dp}, {' '.join(options)}"
        print(f"  {measured / MIB:6.0f} {predicted / MIB:6.0f} {predicted / measured - 1:+6.1%}  {label}", flush=True)


def dry(_: Bench) -> None:
    print("Peak GiB of the top layout on H100s: dry run, predicted")
    for overrides in DRY_RUNS:
        report = plan("cluster.gpu=h100", "plan.dry_run=true", *overrides.split())
        top, peak = report["layouts"][0], max(stage["peak_bytes"] for stage in report["dry_run"])
        figures = f"{peak / 2**30:6.1f} {top['memory_bytes'] / 2**30:6.1f} {top['memory_bytes'] / peak - 1:+6.1%}"
        print(f"  {figures}  {overrides}\n{'':24}{' '.join(top['overrides'])}", flush=True)


def published(_: Bench) -> None:
    print("Published, and predicted for shardline with the same layout")
    for name, (unit, value, overrides) in PUBLISHED.items():
        top = plan("cluster.gpu=h100", "optim=adamw", ANY_MEMORY, *overrides.split())["layouts"][0]
        predicted = top["mfu"] if unit == "MFU" else top["tokens_per_s"] / (top["tp"] * top["dp"])
        print(f"  {name:28} {unit:13} {value:8,.5g} {predicted:8,.5g} {predicted / value - 1:+6.0%}", flush=True)


def choice(bench: Bench) -> None:
    """Every layout of two ranks runs in one pair of processes, which spares a hundred start-ups."""
    from .every_layout import time_all

    print("Tokens/s of the planner's choice, and of the fastest of all layouts on 2 ranks")
    for name, shape in CHOICE_SHAPES.items():
        settings = [*settings_of(shape), f"train.device={bench.args.device}", f"train.precision={bench.args.precision}"]
        top = plan(*settings, "optim=adamw", "cluster.gpus=2")["layouts"][0]
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(2) as pool:
            speeds = pool.starmap(time_all, [(rank, folder, settings, top["overrides"]) for rank in range(2)], 1)[0]
        medians = {layout: statistics.median(values) for layout, values in speeds.items()}
        best, chosen = max(medians, key=medians.__getitem__), " ".join(top["overrides"])
        print(f"  {name}: {len(medians)} layouts, the slowest at {min(medians.values()):,.0f}")
        share = f"{medians[chosen] / medians[best]:.1%} of the fastest; predicted {top['tokens_per_s']:,.0f}"
        print(f"    {medians[chosen]:8,.0f}  {chosen} ({share})")
        print(f"    {medians[best]:8,.0f}  {best}", flush=True)
        (bench.runner.folder / f"{name}.json").write_text(json.dumps(medians, indent=1))


def main() -> None:
    parts = {part.__name__: part for part in (memory, dry, published, choice)}
    parser = argparse.ArgumentParser(prog="python -m bench.plan", description=__doc__)
    add_shared_arguments(parser, output="plan.json")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    args.precision = args.precision or machine.default_precision(args.device)
    machine.confine(args.device)
    with tempfile.TemporaryDirectory() as data:
        bench = Bench(args, Path(data))
        for part in args.parts:
            parts[part](bench)


if __name__ == "__main__":
    main()
