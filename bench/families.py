"""Training T5 and BERT beside transformers + accelerate, on two data-parallel ranks and from the same weights."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from . import machine
from .runner import LOCAL_ONLY, TORCHRUN, read_metrics
from .throughput import UNTIMED_STEPS

MODELS = {"t5": "google-t5/t5-small", "bert": "google-bert/bert-base-uncased"}
ROWS, SEQ_LEN = 16, 128
PEER_SETTINGS = {"t5": ["eager", "eager sorted", "compiled sorted"], "bert": ["eager", "compiled"]}
ENVIRONMENT = {key: value for key, value in LOCAL_ONLY.items() if key != "HF_HUB_OFFLINE"}


def ours(family: str, args: argparse.Namespace, folder: Path) -> tuple[float, int]:
    """Targets per second, and per step."""
    data = [f"data.path={args.source}", *[f"data.target_path={args.target}"] * (family == "t5")]
    data += [f"data.source_len={args.source_len}"] * (family == "t5")
    settings = [f"model.pretrained={MODELS[family]}", f"data.seq_len={SEQ_LEN}", f"train.batch_size={ROWS}"]
    settings += [
        f"train.steps={UNTIMED_STEPS + args.steps}",
        "parallel.dp=2",
        "eval.max_rows=2",
        f"run.dir={folder}/{family}",
    ]
    settings += [f"train.device={args.device}", f"train.precision={args.precision}", "checkpoint.enabled=false"]
    _run("-m", "shardline.launch", "train", *data, *settings, f"data.cache_dir={folder}/cache")
    metrics = read_metrics(folder / family / "metrics.jsonl")
    places = ROWS * (SEQ_LEN + args.source_len * (family == "t5"))
    targets = (metrics[-1]["tokens"] - metrics[UNTIMED_STEPS - 1]["tokens"]) / args.steps
    steps_per_s = statistics.median(step["tokens_per_s"] for step in metrics[UNTIMED_STEPS:]) / places
    return targets * steps_per_s, round(targets)


def theirs(family: str, settings: str, targets: int, args: argparse.Namespace) -> float:
    job = {"model": MODELS[family], "settings": settings, "targets": targets, "rows": ROWS, "seq_len": SEQ_LEN}
    job |= {key: str(getattr(args, key)) for key in ("source", "target", "device", "precision")}
    job |= {"untimed": UNTIMED_STEPS, "steps": args.steps}
    launcher = *TORCHRUN, "--local-addr=127.0.0.1", "--nproc-per-node=2"
    return float(_run(*launcher, "-m", "bench.peers.encoders", json.dumps(job)).splitlines()[-1])


def _run(*arguments: str) -> str:
    result = subprocess.run([sys.executable, *arguments], env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.families", description=__doc__)
    parser.add_argument("--families", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--source", type=Path, help="a text, a sentence to a line. Default: Python's documentation")
    parser.add_argument("--target", type=Path, help="the line that answers each. Default: the next one")
    parser.add_argument("--source-len", type=int, default=SEQ_LEN, help=f"beside rows of {SEQ_LEN} targets")
    parser.add_argument("--peers", nargs="+", help=f"default: {PEER_SETTINGS}")
    parser.add_argument("--steps", type=int, default=4, help="timed steps")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: bf16 where the hardware has it")
    args = parser.parse_args()
    args.precision = args.precision or machine.default_precision(args.device)
    machine.confine(args.device)
    with tempfile.TemporaryDirectory() as folder:
        if not args.source:
            lines = [line.strip() for text in topics.values() for line in text.splitlines() if len(line.split()) > 2]
            args.source, args.target = Path(folder, "source.txt"), Path(folder, "target.txt")
            args.source.write_text("\n".join(lines[:-1]), encoding="utf-8")
            args.target.write_text("\n".join(lines[1:]), encoding="utf-8")
        for family in args.families:
            speed, targets = ours(family, args, Path(folder))
            print(f"{family}: targets/s, at {targets:,} a step\n  {'shardline':32} {speed:7.1f}", flush=True)
            for settings in args.peers or PEER_SETTINGS[family]:
                peer = theirs(family, settings, targets, args)
                print(f"  {'transformers, ' + settings:32} {peer:7.1f}  ours is {speed / peer:.2f}x", flush=True)


if __name__ == "__main__":
    main()
