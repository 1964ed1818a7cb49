"""How far the loss curves of some variants of a run lie from that of the first.

python -m bench.curves train.steps=20 train.precision=bf16 --variants parallel.tp=1 parallel.tp=2 "parallel.pp=2 ..."
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from .report import print_table
from .runner import read_metrics


def train(overrides: list[str]) -> tuple[np.ndarray, float, float]:
    """The losses, the last validation loss, and the median tokens per second."""
    with tempfile.TemporaryDirectory() as run_dir:
        command = ["-m", "shardline.launch", "train", *overrides, "checkpoint.enabled=false", f"run.dir={run_dir}"]
        subprocess.run([sys.executable, *command], check=True, stdout=sys.stderr)
        steps = read_metrics(Path(run_dir, "metrics.jsonl"))
    speed = float(np.median([step["tokens_per_s"] for step in steps]))
    return np.array([step["loss"] for step in steps]), steps[-1]["val_loss"], speed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.curves", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="shared by all variants")
    parser.add_argument("--variants", nargs="+", required=True, help="each a space-separated list of overrides")
    args = parser.parse_args()
    runs = {variant: train([*args.overrides, *variant.split()]) for variant in args.variants}
    reference = runs[args.variants[0]][0]

    def tenths(losses: np.ndarray) -> np.ndarray:
        return np.array([part.mean() for part in np.array_split(losses, min(10, len(losses)))])

    print_table(
        [
            {
                "variant": variant,
                "largest gap at a step": f"{abs(losses - reference).max():.1e}",
                "largest gap over a tenth of the run": f"{abs(tenths(losses) / tenths(reference) - 1).max():.2%}",
                "val_loss": f"{val_loss:.4f}",
                "tokens/s": f"{speed:,.0f}",
            }
            for variant, (losses, val_loss, speed) in runs.items()
        ]
    )


if __name__ == "__main__":
    main()
