"""How long a save holds up training, beside blocking saves of the same state. One rank, in this process."""

import argparse
import contextlib
import io
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed.checkpoint as dcp

from shardline.conf.entry import run_command
from shardline.train import rank
from shardline.train.checkpoint.saver import Saver

from .report import print_table
from .runner import read_metrics

ROW_TOKENS = 128
in_the_background = Saver.start


def blocking(saver: Saver, *arguments: Any) -> None:
    in_the_background(saver, *arguments)
    saver.judge(loss=0.0)
    saver.wait(must_succeed=True)


def with_torch(saver: Saver, *_: Any) -> None:
    """As torchtitan saves by default. This computes no checksums, and leaves old checkpoints."""
    folder = tempfile.mkdtemp(dir=saver.job.dir)
    state = *saver.engine.model.weights(), *saver.engine.optimizer_state()
    dcp.save({piece.name: values for piece, values in state}, checkpoint_id=folder)


def measure(start: Any, settings: list[str], every: int, saves: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        run = [f"run.dir={folder}/run", f"checkpoint.every={every}", f"train.steps={every * (saves + 1)}"]
        with (
            mock.patch.object(sys, "argv", ["shardline", *run, *settings]),
            mock.patch.object(Saver, "start", start),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            run_command(rank.run)
        steps = read_metrics(Path(folder, "run/metrics.jsonl"))
    seconds = [ROW_TOKENS / step["tokens_per_s"] for step in steps]
    undisturbed = statistics.median(seconds[1:every])
    stalls = [step["save_seconds"] for step in steps if "save_seconds" in step]
    after = [sum(seconds[first : first + every]) - every * undisturbed for first in range(every, len(steps), every)]
    return {
        "stall s": statistics.median(stalls),
        "later steps slowed by s": statistics.median(after),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.saving", description=__doc__)
    parser.add_argument("--every", type=int, default=5, help="steps, which must outlast a save")
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("overrides", nargs="*", default=["model=gpt2"], metavar="KEY=VALUE")
    args = parser.parse_args()
    settings = [f"data.seq_len={ROW_TOKENS}", "train.batch_size=1", "optim=adamw", "train.compile=false"]
    settings += ["eval.max_rows=1", *args.overrides]
    ways = {"shardline": in_the_background, "the same, blocking": blocking, "torch.distributed.checkpoint": with_torch}
    results = {name: measure(start, settings, args.every, args.saves) for name, start in ways.items()}
    print_table(
        [
            {"save": name}
            | {column: f"{value:.3f}" for column, value in result.items()}
            | {"shardline's stall over this": f"{results['shardline']['stall s'] / result['stall s']:.2f}"}
            for name, result in results.items()
        ]
    )


if __name__ == "__main__":
    main()
