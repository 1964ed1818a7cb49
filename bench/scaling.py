"""What zero-bubble schedules, context parallelism and ZeRO-3 gain, each measured through the command line."""

import argparse
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from . import corpus, machine
from .job import Job, add_shared_arguments
from .runner import Outcome, Runner
from .shapes import SHAPES, Layout, Shape
from .throughput import UNTIMED_STEPS

MIB = 2**20
WIDE = Shape(dim=512, layers=8, heads=8, kv_heads=2, ffn_dim=1408, vocab_size=512, seq_len=16, rows=8)


class Bench:
    def __init__(self, args: argparse.Namespace, data: Path) -> None:
        self.args, self.data, self.runner = args, data, Runner(args.output, args.timeout)

    def run(self, shape: Shape, layout: Layout, steps: int, *overrides: str) -> Outcome:
        args, data = self.args, self.data / f"{shape.vocab_size}-{steps * shape.tokens_per_step}"
        if not data.exists():
            corpus.write_zipf(data, shape.vocab_size, (steps + 1) * shape.tokens_per_step, 4 * shape.seq_len)
        common = {"trainer": "shardline", "device": args.device, "precision": args.precision, "data": data}
        [outcome] = self.runner.run(
            Job(shape=shape, layout=layout, steps=steps, overrides=(*overrides, *args.overrides), **common)
        )
        if outcome.error:
            raise SystemExit(outcome.error)
        return outcome

    def schedules(self) -> None:
        """Turn by turn, so that a slow spell of the machine falls on all alike."""
        print("pp=2, 4 microbatches: median tokens/s, and peak tensor MiB")
        for name in self.args.shapes:
            shape, speeds, memory = SHAPES[name], {}, {}
            for schedule in self.args.schedules * self.args.turns:
                options = f"parallel.schedule={schedule}", f"train.micro_batch_size={shape.rows // 4}"
                outcome = self.run(shape, Layout(pp=2), UNTIMED_STEPS + self.args.steps, *options)
                speeds.setdefault(schedule, []).extend(step["tokens_per_s"] for step in outcome.metrics[UNTIMED_STEPS:])
                memory[schedule] = outcome.tensor_bytes / MIB
            medians = {schedule: statistics.median(values) for schedule, values in speeds.items()}
            for schedule, speed in medians.items():
                ratio = speed / medians[self.args.schedules[0]]
                print(f"  {name:10} {schedule:12} {speed:8,.0f}  {ratio:.2f}x  {memory[schedule]:6,.0f}", flush=True)

    def context(self) -> None:
        print("Activations: the peak tensor MiB that one more row in a microbatch adds, and tokens/s")
        for kv_heads in (2, 4):
            shape, per_row = replace(SHAPES["long"], kv_heads=kv_heads), {}
            for cp in (1, 2):
                options = [(f"parallel.cp={cp}", f"train.micro_batch_size={rows}") for rows in (2, 4)]
                small, large = (self.run(shape, Layout(), UNTIMED_STEPS + 1, *each) for each in options)
                per_row[cp] = (large.tensor_bytes - small.tensor_bytes) / 2 / MIB
                print(
                    f"  kv_heads={kv_heads} cp={cp}  {per_row[cp]:6.1f}  {per_row[cp] / per_row[1]:.2f}x  "
                    f"{small.metrics[-1]['tokens_per_s']:8,.0f}",
                    flush=True,
                )

    def zero(self) -> None:
        print(
            "zero=3: the peak tensor bytes on a rank that each added parameter costs, and the deeper model's peak MiB"
        )
        deep = replace(WIDE, layers=2 * WIDE.layers)
        added = deep.work.spec.parameter_count - WIDE.work.spec.parameter_count
        for engine in self.args.engines:
            for ranks in (1, 2, 4):
                options = "parallel.zero=3", f"parallel.engine={engine}", "train.micro_batch_size=1"
                small, large = (
                    self.run(replace(shape, rows=2 * ranks), Layout(dp=ranks), 2, *options).tensor_bytes
                    for shape in (WIDE, deep)
                )
                cost = (large - small) / added
                print(
                    f"  {engine:9} dp={ranks}  {cost:5.2f} = {cost * ranks:4.1f} / ranks  {large / MIB:5.0f}",
                    flush=True,
                )


def main() -> None:
    parts = ["schedules", "context", "zero"]
    parser = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    add_shared_arguments(parser, output="scaling.json")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["reference", "deep", "long"])
    parser.add_argument("--schedules", nargs="+", default=["1f1b", "zero_bubble", "interleaved"])
    parser.add_argument("--engines", nargs="+", default=["torch", "deepspeed"])
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each turn")
    parser.add_argument("--turns", type=int, default=2)
    args = parser.parse_args()
    args.precision = args.precision or machine.default_precision(args.device)
    machine.confine(args.device)
    with tempfile.TemporaryDirectory() as data:
        bench = Bench(args, Path(data))
        for part in args.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
