"""The run folder: what it is called, and who may write to it."""

import hashlib
import json
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from ..conf.convert import SAVED_HEADER
from ..conf.schema import Config
from ..model.errors import UserError

CONFIG, METRICS, PLOT = "config.yaml", "metrics.jsonl", "loss.png"
FINISHED = ".finished"  # outlives the checkpoints, which users delete to free space


def default_run_dir(config: Config) -> str:
    """Named after the settings that decide the result, so that the same command finds its own run again."""
    train = config.train
    deciding = [
        asdict(config.model),
        asdict(config.optim),
        asdict(replace(config.data, cache_dir="")),
        [train.steps, train.batch_size, train.precision, train.seed],
        train.init_from and [train.init_from, config.checkpoint.step],
    ]
    digest = hashlib.sha256(json.dumps(deciding).encode()).hexdigest()[:10]
    return f"runs/{config.model.layers}x{config.model.dim}-{digest}"


def lock(run_dir: Path) -> AbstractContextManager[object]:
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        return FileLock(run_dir / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another job is using run.dir={run_dir}. Wait for it, or choose another run.dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to run.dir={run_dir}: {error.strerror}. Choose another.") from error


def holds_run(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and (folder / CONFIG).read_bytes().startswith(SAVED_HEADER.encode())


def require_nothing_to_lose(run_dir: Path) -> None:
    """Before starting from step 1. Only a run that died before its first checkpoint may be overwritten."""
    if (run_dir / FINISHED).exists():
        raise UserError(f"run.dir={run_dir} holds a finished run that has no checkpoint. Choose another run.dir.")
    for name in () if holds_run(run_dir) else (CONFIG, METRICS, PLOT):
        if (run_dir / name).exists():
            raise UserError(f"run.dir={run_dir} holds a {name} that is not shardline's. Choose another run.dir.")
