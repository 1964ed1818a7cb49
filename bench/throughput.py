"""Tokens per second and peak memory of shardline and its peers, on the same shape, precision and causal mask."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

from . import corpus, machine
from .job import Job, add_shared_arguments
from .report import Row, print_tables
from .runner import PEER_MODULES, Outcome, Runner
from .shapes import LAYOUTS, SHAPES, Settings

DEFAULT_SHAPES = {"cpu": ["reference", "deep", "long"], "cuda": ["llama3_1b", "gpt2"]}
OURS = {"shardline": {}, "shardline-fp8": {"precision": "fp8"}, "shardline-muon": {"optimizer": "muon"}}
UNTIMED_STEPS = 2  # the first compiles; the second is the first to run beside the optimizer's state


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.throughput", description=__doc__)
    add_shared_arguments(parser, output="throughput.json")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, help=f"default: {DEFAULT_SHAPES}")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, help="default: those on which the shape has peers")
    trainers = [*OURS, *PEER_MODULES]
    parser.add_argument("--trainers", nargs="+", choices=trainers, default=trainers, help="default: all")
    parser.add_argument("--steps", type=int, default=4, help=f"timed steps, after {UNTIMED_STEPS} untimed ones")
    parser.add_argument("--turns", type=int, default=1, help="after the first, ours and the fastest peer run again")
    parser.add_argument("--micro-batches", nargs="+", type=int, help="for the peers, instead of the shape's own")
    parser.add_argument("--tuned-peers", action="store_true", help="also run each peer with shardline's CPU tuning")
    parser.add_argument("--warm", type=int, metavar="N", help="first fill the peers' compiler caches, N at a time")
    args = parser.parse_args()
    args.shapes = args.shapes or DEFAULT_SHAPES[args.device]
    args.precision = args.precision or machine.default_precision(args.device)
    return args


def contests(args: argparse.Namespace, data: Path) -> Iterator[tuple[Row, list[Job]]]:
    """For each shape, layout and trainer: its row without results, and the jobs of which the fastest counts."""
    steps = UNTIMED_STEPS + args.steps
    for name in args.shapes:
        shape = SHAPES[name]
        corpus.write_zipf(data / name, shape.vocab_size, (steps + 1) * shape.tokens_per_step, 4 * shape.seq_len)
        for layout in args.layouts or shape.candidates:
            job = Job(
                trainer="shardline",
                shape=shape,
                layout=LAYOUTS[layout],
                device=args.device,
                precision=args.precision,
                steps=steps,
                data=data / name,
                overrides=tuple(args.overrides),
            )
            peers = shape.candidates.get(layout, {})
            for trainer in args.trainers:
                if trainer in peers:
                    candidates = with_micro_batches(peers[trainer], args.micro_batches)
                    yield Row(name, layout, trainer), [replace(job, trainer=trainer, settings=s) for s in candidates]
                elif trainer in OURS and (trainer != "shardline-fp8" or args.device == "cuda"):
                    yield Row(name, layout, trainer), [replace(job, **OURS[trainer])]


def with_micro_batches(candidates: list[Settings], sizes: list[int] | None) -> list[Settings]:
    if sizes is None:
        return candidates
    return list(dict.fromkeys(replace(settings, micro_batch=size) for settings in candidates for size in sizes))


def warm_caches(runner: Runner, jobs: list[Job], workers: int) -> None:
    """Blocks are compiled one by one, so a model of one block compiles the same graphs, in little memory."""
    small = [replace(job, shape=replace(job.shape, layers=1), steps=1) for job in jobs if job.trainer != "shardline"]
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(runner.run, small))


def run_contest(runner: Runner, blank: Row, jobs: list[Job], tuned_peers: bool) -> Iterator[tuple[Job, Row]]:
    # On CPU, memory is measured per process, so each job needs its own.
    groups = [jobs] if jobs[0].device == "cuda" else [[job] for job in jobs]
    speeds: list[float] = []
    for group in groups:
        for job, outcome in zip(group, runner.run(*group), strict=True):
            row = fill_row(blank, job, outcome)
            speeds.append(row.tokens_per_s)
            yield job, row
    if tuned_peers and not blank.is_ours and any(speeds):
        job = replace(jobs[speeds.index(max(speeds))], tuned=True)
        yield job, fill_row(blank, job, *runner.run(job))


def take_turns(runner: Runner, plan: list[tuple[Row, list[Job]]], args: argparse.Namespace) -> Iterator[Row]:
    """A machine's speed drifts over minutes, so the trainers of a layout alternate."""
    for _, rivals in groupby(plan, key=lambda contest: (contest[0].shape, contest[0].layout)):
        tried = []
        for blank, jobs in rivals:
            for job, row in run_contest(runner, blank, jobs, args.tuned_peers):
                tried.append((job, row))
                yield row
        tried.sort(key=lambda each: each[1].tokens_per_s)
        fastest = {(row.trainer if row.is_ours else "peer", row.tuned): (job, row) for job, row in tried}
        for _ in range(args.turns - 1):
            yield from (fill_row(row, job, *runner.run(job)) for job, row in fastest.values() if not row.error)


def fill_row(blank: Row, job: Job, outcome: Outcome) -> Row:
    row = replace(
        blank,
        settings=str(job.settings or " ".join(job.overrides) or "defaults"),
        tuned=job.tuned,
        error=outcome.error,
        wall_seconds=outcome.wall_seconds,
    )
    if outcome.error:
        return row
    speeds = [step["tokens_per_s"] for step in outcome.metrics[UNTIMED_STEPS:]]
    return replace(
        row,
        tokens_per_s=statistics.median(speeds),
        step_tokens_per_s=speeds,
        losses=[step["loss"] for step in outcome.metrics],
        flops_per_rank=statistics.median(speeds) * job.shape.work.flops_per_token / job.layout.ranks,
        tensor_bytes=outcome.tensor_bytes,
        resident_bytes=outcome.resident_bytes,
    )


def main() -> None:
    args = parse_arguments()
    machine.confine(args.device)
    measured = [machine.measure(args.device, args.precision)]
    runner = Runner(args.output, args.timeout)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as data:
        plan = list(contests(args, Path(data)))
        if args.warm:
            warm_caches(runner, [job for _, jobs in plan for job in jobs], args.warm)
        for row in take_turns(runner, plan, args):
            print(row, flush=True)
            rows.append(row)
            measured.append(machine.measure(args.device, args.precision))  # the ceiling drifts as the trainers do
            results = {"machine": asdict(machine.typical(measured)), "precision": args.precision}
            args.output.write_text(json.dumps(results | {"rows": list(map(asdict, rows))}, indent=1))
    print_tables(machine.typical(measured), args.precision, rows)


if __name__ == "__main__":
    main()
