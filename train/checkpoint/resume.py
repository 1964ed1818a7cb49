"""Where a run starts: its own newest checkpoint, another run's weights, or fresh ones."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...conf.convert import flatten
from ...conf.schema import Config
from ...model.errors import UserError
from ...model.initialise import initialise
from ..engine import Engine
from ..folder import require_nothing_to_lose
from ..job import Job
from .store import Checkpoint, Progress, open_checkpoint, saved_steps
from .tensors import load_tensors


@dataclass(frozen=True)
class Start:
    resumed: Checkpoint | None = None
    init_from: Checkpoint | None = None

    @property
    def progress(self) -> Progress:
        return self.resumed.progress if self.resumed else Progress()

    def changed_settings(self, config: Config) -> str:
        """Since the checkpoint that is resumed."""
        assert self.resumed
        old, new = (dict(flatten(asdict(each))) for each in (self.resumed.config, config))
        return _changes(old, new | {"train.stop_at": old["train.stop_at"]})

    def load(self, engine: Engine, config: Config) -> None:
        if self.resumed:
            load_tensors(engine.state(), self.resumed.folder)
            engine.updates = self.resumed.progress.updates
        elif self.init_from:
            load_tensors(engine.model.weights(), self.init_from.folder)
        else:
            initialise(engine.model.weights(), config.model, config.train.seed)


def find_start(job: Job, fingerprints: dict[str, str]) -> Start:
    config = job.config

    def other_weights(saved: Checkpoint) -> str:
        return _changes(_weights_identity(saved.config, saved.fingerprints), _weights_identity(config, fingerprints))

    if saved_steps(job.dir):
        own = open_checkpoint("run.dir", job.dir)
        if changes := other_weights(own):
            raise UserError(f"run.dir={job.dir} holds a different model: {changes}. Choose another run.dir.")
        if changes := _changes(_run_identity(own.config, own.fingerprints), _run_identity(config, fingerprints)):
            raise UserError(
                f"run.dir={job.dir} holds a different run: {changes}. Choose another run.dir; to start it from these "
                f"weights, add train.init_from={job.dir}."
            )
        return Start(resumed=own)
    require_nothing_to_lose(job.dir)
    if config.train.init_from is None:
        return Start()
    source = open_checkpoint("train.init_from", Path(config.train.init_from).expanduser(), config.checkpoint.step)
    if changes := other_weights(source):
        raise UserError(f"train.init_from={config.train.init_from} has a different model: {changes}. Use its settings.")
    return Start(init_from=source)


def _weights_identity(config: Config, fingerprints: dict[str, str]) -> dict[str, Any]:
    """What gives weights their meaning."""
    free = {"model.dropout", "model.init_std"}
    if config.model.positions == "rope":
        free.add("model.max_positions")
    model = {key: value for key, value in flatten(asdict(config.model), "model.") if key not in free}
    return model | {"data.tokenizer": fingerprints["data.tokenizer"]}


def _run_identity(config: Config, fingerprints: dict[str, str]) -> dict[str, Any]:
    """What gives the optimizer state and the data position theirs."""
    return {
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
