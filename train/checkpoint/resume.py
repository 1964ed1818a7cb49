"""Where a run starts: its own newest checkpoint, another run's weights, or fresh ones."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from ...conf.entry import flatten
from ...conf.schema import Config
from ...model.errors import UserError
from ...model.initialise import initialise
from ..engine import Engine
from ..job import Job
from .store import Checkpoint, Progress, open_checkpoint, saved_steps
from .tensors import load_tensors


@dataclass(frozen=True)
class Start:
    own: Checkpoint | None = None
    borrowed: Checkpoint | None = None

    @property
    def progress(self) -> Progress:
        return self.own.progress if self.own else Progress()

    def load(self, engine: Engine, config: Config) -> None:
        if self.own:
            load_tensors(engine.state(), self.own.folder)
            engine.updates = self.own.progress.updates
        elif self.borrowed:
            load_tensors(engine.model.weights(), self.borrowed.folder)
        else:
            initialise(engine.model.weights(), config.model, config.train.seed)


def find_start(job: Job, fingerprints: dict[str, str]) -> Start:
    config = job.config
    if saved_steps(job.dir):
        own = open_checkpoint("run.dir", job.dir)
        if changes := _changes(_run_identity(own.config, own.fingerprints), _run_identity(config, fingerprints)):
            raise UserError(
                f"run.dir={job.dir} holds a different run: {changes}. Choose another run.dir; to start it from these "
                f"weights, add train.init_from={job.dir}."
            )
        return Start(own=own)
    if _finished_without_checkpoints(job.dir):
        raise UserError(f"run.dir={job.dir} holds a finished run that saved no checkpoint. Choose another run.dir.")
    if config.train.init_from is None:
        return Start()
    source = open_checkpoint("train.init_from", Path(config.train.init_from).expanduser(), config.checkpoint.step)
    if changes := _changes(
        _weights_identity(source.config, source.fingerprints), _weights_identity(config, fingerprints)
    ):
        raise UserError(f"train.init_from={config.train.init_from} has a different model: {changes}. Use its settings.")
    return Start(borrowed=source)


def _finished_without_checkpoints(run_dir: Path) -> bool:
    """Then its metrics are all that there is of it. Any other run with no checkpoint has to start again."""
    try:
        earlier = yaml.safe_load((run_dir / "config.yaml").read_bytes())
        steps_done = (run_dir / "metrics.jsonl").read_bytes().count(b"\n")
    except FileNotFoundError:
        return False
    return not earlier["checkpoint"]["enabled"] and steps_done == earlier["train"]["steps"]


def _weights_identity(config: Config, fingerprints: dict[str, str]) -> dict[str, Any]:
    """What gives weights their meaning."""
    free = {"model.dropout", "model.init_std"} | (
        {"model.max_positions"} if config.model.positions == "rope" else set()
    )
    model = {key: value for key, value in flatten(asdict(config.model), "model.") if key not in free}
    return model | {"data.tokenizer": fingerprints["data.tokenizer"]}


def _run_identity(config: Config, fingerprints: dict[str, str]) -> dict[str, Any]:
    """What also gives the optimizer state and the data position theirs."""
    return _weights_identity(config, fingerprints) | {
        "the text of data.path": fingerprints["data.path"],
        "data.seq_len": config.data.seq_len,
        "data.mask_documents": config.data.mask_documents,
        "holding text out (no data.val_path)": config.data.val_path is None,
        "train.seed": config.train.seed,
        "optim": config.optim.name,
    }


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    changed = (key for key in old | new if old.get(key) != new.get(key))
    return "; ".join(f"{key} was {old.get(key)} and is now {new.get(key)}" for key in changed)
