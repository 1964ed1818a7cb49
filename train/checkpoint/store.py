"""The checkpoints of a run: RUN/checkpoints/step-N, each either complete or absent."""

import json
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ...conf.convert import config_from
from ...conf.schema import Config
from ...model.errors import UserError, listing
from ...model.parameters import Placed
from ..data.tokenizer import Tokenizer, load_tokenizer
from .tensors import save_tensors

FORMAT = 1
PARTIAL = "checkpoints/partial"


@dataclass
class Progress:
    step: int = 0
    updates: int = 0  # the steps that were not skipped
    rows: int = 0  # drawn so far: the position in the data
    tokens: int = 0  # targets so far


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: Progress
    config: Config
    fingerprints: dict[str, str]  # of the tokenizer and the data, by setting

    def tokenizer(self) -> Tokenizer:
        saved = self.folder / "tokenizer"
        return load_tokenizer(str(saved) if saved.exists() else "bytes")


def saved_steps(run_dir: Path) -> list[int]:
    numbers = (folder.name.removeprefix("step-") for folder in run_dir.glob("checkpoints/step-*"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def open_checkpoint(key: str, run_dir: Path, step: int | None = None) -> Checkpoint:
    """The one at `step`, or the newest. `key` is the setting that named `run_dir`."""
    steps = saved_steps(run_dir)
    if not steps:
        raise UserError(f"{key}={run_dir} holds no checkpoint. Give the run.dir of a run that has saved one.")
    if step is not None and step not in steps:
        raise UserError(f"{run_dir} has no checkpoint at step {step}. Choose checkpoint.step from: {listing(steps)}.")
    folder = _folder(run_dir, step or steps[-1])
    try:
        state: dict[str, Any] = json.loads((folder / "state.json").read_text())
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} is damaged ({error}). Move it away to use the checkpoint before it.") from error
    if state["format"] > FORMAT:
        raise UserError(f"{folder} has format {state['format']}, and this shardline reads up to {FORMAT}. Upgrade it.")
    return Checkpoint(folder, Progress(**state["progress"]), config_from(state["config"]), state["fingerprints"])


def save_checkpoint(
    run_dir: Path,
    tensors: Placed,
    progress: Progress,
    config: Config,
    tokenizer: Tokenizer,
    fingerprints: dict[str, str],
) -> None:
    """Called on every rank. Older checkpoints go only after this one is complete and on disk."""
    partial = run_dir / PARTIAL
    save_tensors(tensors, partial)
    if dist.get_rank() != 0:
        return
    tokenizer.save(partial / "tokenizer")
    state = {"format": FORMAT, "progress": asdict(progress), "fingerprints": fingerprints, "config": asdict(config)}
    (partial / "state.json").write_text(json.dumps(state, indent=2))
    _sync(*partial.rglob("*"), partial)
    partial.rename(_folder(run_dir, progress.step))
    _sync(partial.parent)
    for step in saved_steps(run_dir)[: -config.checkpoint.keep]:
        # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
        shutil.rmtree(_folder(run_dir, step).rename(partial))


def remove_partial(run_dir: Path) -> None:
    """What a job that was killed while saving left behind."""
    shutil.rmtree(run_dir / PARTIAL, ignore_errors=True)


def _folder(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step}"


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
