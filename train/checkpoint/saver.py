"""Saves checkpoints while training goes on."""

import json
import math
import threading
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ...model.errors import UserError, first_line
from ..disk import checksum, publish, sync, write_files
from ..engine import Engine
from ..folder import HAS_WORK
from ..job import Job, Progress
from ..report.metrics import Record
from ..report.reporter import Reporter
from ..team import Team
from . import store
from .tensors import Index, Snapshot

MAX_FAILURES_IN_A_ROW = 3
# Times the loss of guessing. Activations that overflow leave all logits equal, so a ruined run may come back to 1.
LEARNING, GUESSING, EXPLODED = 0.9, 0.99, 2


@dataclass
class _Save:
    progress: Progress
    metrics: Record
    milestone: bool
    loss: futures.Future[float] = field(default_factory=futures.Future)
    failure: futures.Future[UserError | None] = field(default_factory=futures.Future)


class Saver:
    """Every rank makes the same calls. A save is written at once, but counts only after `judge`.

    An update can ruin the weights and leave them finite. Only the next gradients show that.
    """

    def __init__(
        self, job: Job, engine: Engine, team: Team, report: Reporter, state: dict[str, Any], files: dict[str, bytes]
    ) -> None:
        """`state` and the tokenizer's `files` go into every checkpoint. `team` is for this saver's thread alone."""
        self.job, self.engine, self.team, self.report, self.state, self.files = job, engine, team, report, state, files
        self.snapshots = {store.WEIGHTS: Snapshot(), store.OPTIMIZER: Snapshot()}
        self.current: _Save | None = None
        self.failures_in_a_row = 0
        self.guessing_loss, self.has_learned = math.log(job.config.model.vocab_size), False
        if job.config.checkpoint.enabled:
            self._copy()  # so that a lack of memory shows now, and not after hours of work

    @property
    def on_last_chance(self) -> bool:
        return self.failures_in_a_row == MAX_FAILURES_IN_A_ROW - 1

    def start(self, progress: Progress, metrics: Record, milestone: bool) -> None:
        """Returns once this rank has copied its share of the state."""
        if self.current and not self.current.loss.done():
            milestone |= self.current.milestone  # no update has been made since, so this save takes its place
        self.wait(must_succeed=False)
        self._copy()
        self.current = _Save(progress, metrics, milestone)
        threading.Thread(target=self._save, args=(self.current,), name="checkpoint", daemon=True).start()

    def judge(self, loss: float) -> None:
        """The saved weights have given this loss, and finite gradients. NaN drops the save."""
        self.has_learned |= loss < LEARNING * self.guessing_loss
        if self.current and not self.current.loss.done():
            self.current.loss.set_result(loss)

    def wait(self, must_succeed: bool) -> None:
        """Until the save under way is on disk. One that has not been judged is dropped."""
        self.judge(math.nan)
        if not self.current:
            return
        failure, self.current = self.current.failure.result(), None
        self.failures_in_a_row = self.failures_in_a_row + 1 if failure else 0
        if failure and must_succeed:
            steps = store.saved_steps(self.job.dir)
            again = f"goes on from step {steps[-1]}" if steps else "starts from the beginning"
            raise UserError(f"{failure} Once that is mended, the same command {again}.")

    def close(self) -> None:
        """If training has failed, a save that has been judged is still worth its while."""
        if self.current and self.current.loss.done():
            futures.wait([self.current.failure])
        self.judge(math.nan)

    def _copy(self) -> None:
        self.snapshots[store.WEIGHTS].take(self.engine.model.weights(owned=True))
        self.snapshots[store.OPTIMIZER].take(self.engine.optimizer_state(owned=True))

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
            if math.isfinite(save.loss.result()):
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
            for folder in (partial.parent, partial):  # not run.dir itself: if that has gone, it has been moved
                folder.mkdir(exist_ok=True)
            for kind, snapshot in self.snapshots.items():
                index |= snapshot.write(partial / f"{kind}-{self.team.rank:05}")
            sync(*(partial / name for name in index))
            return index, {name: checksum(partial / name) for name in index}

    def _commit(self, partial: Path, save: _Save, written: list[tuple[Index, dict[str, str]]]) -> None:
        index = {name: boxes for own, _ in written for name, boxes in own.items()}
        checksums = {name: value for _, own in written for name, value in own.items()}
        if not all((partial / name).exists() for name in index):
            raise UserError(f"Rank 0 does not see what the others saved. Put run.dir={self.job.dir} on shared storage.")
        small_files = [store.INDEX, *(f"tokenizer/{name}" for name in self.files)]
        state = {
            "format": store.FORMAT,
            "progress": asdict(save.progress),
            **self.state,
            "files": [*index, *small_files],
            "metrics": save.metrics,
            "config": asdict(self.job.config),
        }
        diverged = self._has_diverged(save.loss.result())
        marks = [store.KEEP] * save.milestone + [store.DIVERGED] * diverged
        with self._explaining(save):
            self.report.flush()
            write_files(partial / "tokenizer", self.files)
            write_files(partial, {store.INDEX: _json(index), store.STATE: _json(state, indent=2)})
            checksums |= {name: checksum(partial / name) for name in (store.STATE, *small_files)}
            write_files(partial, {store.CHECKSUMS: _json(checksums, indent=2)} | dict.fromkeys(marks, b""))
            publish(partial, store.step_folder(self.job.dir, save.progress.step))
        self._retire_older(diverged)

    def _has_diverged(self, loss: float) -> bool:
        had_diverged = store.newest_sound(self.job.dir) != max(store.saved_steps(self.job.dir), default=None)
        return loss > self.guessing_loss * (GUESSING if self.has_learned or had_diverged else EXPLODED)

    def _retire_older(self, diverged: bool) -> None:
        run_dir = self.job.dir
        try:
            (run_dir / HAS_WORK).touch()
            sync(run_dir)
            store.remove_old(run_dir, self.job.config.checkpoint.keep)
        except OSError as error:
            self.report.say(f"warning: old checkpoints cannot be removed ({error}).")
        if diverged and (sound := store.newest_sound(run_dir)):
            self.report.say(
                f"warning: the loss is no better than guessing, so step {sound} is kept too. To go back to it, move "
                f"the later folders out of {run_dir / 'checkpoints'}, and run again with a lower optim.lr."
            )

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
