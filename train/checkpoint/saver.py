"""Saves checkpoints while training goes on."""

import json
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ...model.errors import UserError, first_line
from ...model.parameters import Placed
from ..disk import checksum, publish, sync, write_files
from ..folder import HAS_WORK
from ..job import Job, Progress
from ..report.reporter import Reporter
from ..team import Team
from . import store
from .tensors import Index, Snapshot

MAX_FAILURES_IN_A_ROW = 3


@dataclass
class _Save:
    progress: Progress
    milestone: bool
    healthy: Future[bool] = field(default_factory=Future)
    failure: Future[UserError | None] = field(default_factory=Future)


class Saver:
    """Every rank makes the same calls. A save is written at once, but counts only after `judge(healthy=True)`.

    An update can ruin the weights and leave them finite. Only the next gradients show that.
    """

    def __init__(self, job: Job, team: Team, report: Reporter, state: dict[str, Any], files: dict[str, bytes]) -> None:
        """`state` and `files` go into every checkpoint. `team` is for this saver's thread alone."""
        self.job, self.team, self.report, self.state, self.files = job, team, report, state, files
        self.snapshots = {store.WEIGHTS: Snapshot(), store.OPTIMIZER: Snapshot()}
        self.current: _Save | None = None
        self.failures_in_a_row = 0

    def start(self, weights: Placed, optimizer: Placed, progress: Progress, milestone: bool) -> None:
        """Returns once this rank has copied the pieces, which no other rank may give too."""
        if self.current and not self.current.healthy.done():
            milestone |= self.current.milestone  # no update has been made since, so this save takes its place
        self.wait(tolerated=MAX_FAILURES_IN_A_ROW - 1)
        self.snapshots[store.WEIGHTS].take(weights)
        self.snapshots[store.OPTIMIZER].take(optimizer)
        self.current = _Save(progress, milestone)
        threading.Thread(target=self._save, args=(self.current,), name="checkpoint", daemon=True).start()

    def judge(self, healthy: bool) -> None:
        if self.current and not self.current.healthy.done():
            self.current.healthy.set_result(healthy)

    def wait(self, tolerated: int = 0) -> None:
        """Until the save under way is on disk. One that has not been judged is dropped."""
        self.judge(healthy=False)
        if not self.current:
            return
        failure, self.current = self.current.failure.result(), None
        self.failures_in_a_row = self.failures_in_a_row + 1 if failure else 0
        if self.failures_in_a_row > tolerated:
            steps = store.saved_steps(self.job.dir)
            again = f"goes on from step {steps[-1]}" if steps else "starts from the beginning"
            raise UserError(f"{failure} Once that is mended, the same command {again}.")

    def _save(self, save: _Save) -> None:
        try:
            save.failure.set_result(self._try(save))
        except BaseException as error:  # for the training thread, when it next waits
            save.failure.set_exception(error)

    def _try(self, save: _Save) -> UserError | None:
        team, failure = self.team, None
        partial = team.from_leader(lambda: store.partial_folder(self.job.dir))
        try:
            written = team.each(lambda: self._write_own(partial, save))
            if save.healthy.result():
                team.from_leader(lambda: self._commit(partial, save, written))
        except UserError as error:
            failure = error
            if save.progress.step < self.job.last_step:
                self.report.say(f"warning: {error}")
        team.from_leader(lambda: store.remove_partial(self.job.dir))
        return failure

    def _write_own(self, partial: Path, save: _Save) -> tuple[Index, dict[str, str]]:
        index: Index = {}
        with self._explaining(save):
            partial.mkdir(parents=True, exist_ok=True)
            for kind, snapshot in self.snapshots.items():
                if snapshot.copies:
                    index |= snapshot.write(partial / f"{kind}-{self.team.rank:05}.safetensors")
            sync(*(partial / name for name in index))
            return index, {name: checksum(partial / name) for name in index}

    def _commit(self, partial: Path, save: _Save, written: list[tuple[Index, dict[str, str]]]) -> None:
        """Older checkpoints go only after this one is complete and on disk."""
        index = {name: boxes for own, _ in written for name, boxes in own.items()}
        checksums = {name: value for _, own in written for name, value in own.items()}
        if not all((partial / name).exists() for name in index):
            raise UserError(f"Rank 0 does not see what the others saved. Put run.dir={self.job.dir} on shared storage.")
        state = {
            "format": store.FORMAT,
            "progress": asdict(save.progress),
            **self.state,
            "files": [*index, store.INDEX, *(f"tokenizer/{name}" for name in self.files)],
            "config": asdict(self.job.config),
        }
        with self._explaining(save):
            self.report.flush()
            write_files(partial / "tokenizer", self.files)
            write_files(partial, {store.INDEX: _json(index), store.STATE: _json(state, indent=2)})
            checksums |= {
                name: checksum(partial / name) for name in [*state["files"], store.STATE] if name not in index
            }
            (partial / store.CHECKSUMS).write_bytes(_json(checksums, indent=2))
            if save.milestone:
                (partial / store.KEEP).touch()
            publish(partial, store.step_folder(self.job.dir, save.progress.step))
            sync(self.job.dir)
            (self.job.dir / HAS_WORK).touch()
            store.remove_old(self.job.dir, self.job.config.checkpoint.keep)

    @contextmanager
    def _explaining(self, save: _Save) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Step {save.progress.step} could not be saved in run.dir={self.job.dir} ({first_line(error)}). "
                "Earlier checkpoints are whole."
            ) from error


def _json(value: Any, indent: int | None = None) -> bytes:
    return json.dumps(value, indent=indent).encode()
