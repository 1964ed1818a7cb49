"""The run folder: what it is called, and who may write to it."""

import errno
import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout

from ..conf.convert import DEFAULTS, SAVED_HEADER, flatten
from ..conf.inherit import stated
from ..conf.schema import Config, MixedSource
from ..model.errors import UserError

CONFIG, METRICS, PLOT = "config.yaml", "metrics.jsonl", "loss.png"
HAS_WORK = ".has-work"  # outlives the checkpoints, which users delete to free space
WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.EACCES)
DECIDING = ("model.", "optim.", "data.", "train.")
NOT_DECIDING = ("data.cache_dir", "train.micro_batch_size", "train.compile", "train.device", "train.stop_at")


def run_dir_of(config: Config) -> Path:
    return Path(config.run.dir or _default_run_dir(config)).expanduser()


def _default_run_dir(config: Config) -> str:
    """Named after the settings that decide the result, so that the same command finds its own run again.

    Those left at their defaults do not count, so that a new setting in a later version renames no run.
    """
    defaults = dict(flatten(DEFAULTS))
    deciding = {
        key: value
        for key, value in flatten(asdict(config))
        if key.startswith(DECIDING) and key not in NOT_DECIDING and value != defaults.get(key)
    }
    deciding["data.mix"] = [
        {key: value for key, value in source.items() if value != getattr(MixedSource, key)}
        for source in deciding.get("data.mix", ())
    ]
    start = config.train.init_from or config.model.pretrained
    if start:  # where a setting at its default value may still overrule that of the given weights
        deciding |= {f"model.{key}": asdict(config.model)[key] for key in stated("model")}
    step = config.train.init_from and config.checkpoint.step
    digest = hashlib.sha256(json.dumps([deciding, step], sort_keys=True).encode()).hexdigest()[:10]
    name = re.sub(r"[^\w-]+", "-", Path(start).name)[:40].strip("-") if start else ""
    return f"runs/{name or f'{config.model.layers}x{config.model.dim}'}-{digest}"


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """A folder that was made for a job which is then refused goes again."""
    lock, new = FileLock(run_dir / ".lock"), not run_dir.exists()
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another job is using run.dir={run_dir}. Wait for it, or choose another run.dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to run.dir={run_dir}: {error.strerror}. Choose another.") from error
    try:
        yield
    finally:
        if new and [entry.name for entry in run_dir.glob("*")] == [".lock"]:
            shutil.rmtree(run_dir, ignore_errors=True)
        lock.release()


def holds_run(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and (folder / CONFIG).read_bytes().startswith(SAVED_HEADER.encode())


def require_nothing_to_lose(run_dir: Path) -> None:
    """Before starting from step 1. Only a run that died before its first checkpoint may be overwritten."""
    if (run_dir / HAS_WORK).exists():
        raise UserError(f"run.dir={run_dir} holds a run, and no checkpoint to go on from. Choose another run.dir.")
    for name in () if holds_run(run_dir) else (CONFIG, METRICS, PLOT):
        if (run_dir / name).exists():
            raise UserError(f"run.dir={run_dir} holds a {name} that is not shardline's. Choose another run.dir.")
