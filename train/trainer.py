"""The training loop."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ..model.errors import UserError
from ..model.initialise import initialise
from ..model.stored import StoredTensors
from ..parallel.decoder import decoding
from ..parallel.mesh import Mesh
from ..parallel.parallelize import parallelize
from . import hardware
from .checkpoint.saver import Saver
from .continuation import Continuation
from .data.dataset import Data
from .data.loader import Loader, Microbatches
from .engine import Engine, Totals, evaluate
from .job import Job, Progress
from .optim.schedule import learning_rate
from .report.metrics import Metrics
from .report.reporter import Reporter
from .team import Team
from .world import World

MAX_SKIPS_IN_A_ROW = 5


@dataclass(frozen=True)
class Start:
    progress: Progress
    tensors: StoredTensors | None  # weights, and the optimizer's state too if there is progress. None: random weights
    context: int
    description: str


class Trainer:
    def __init__(self, job: Job, world: World, data: Data, start: Start, report: Reporter) -> None:
        self.job, self.data, self.report, self.progress = job, data, report, start.progress
        config = self.config = job.config
        self.sample = Continuation(data.tokenizer, config.generate, start.context) if config.eval.sample else None
        mesh = self.mesh = Mesh(job.layout, world.device, world.timeout)
        train, seq_len = config.train, config.data.seq_len
        model = parallelize(
            config.model, job.layout, mesh, seq_len=seq_len, precision=train.precision, compile=train.compile
        )
        self.engine = Engine(model, config.optim)
        if start.tensors is None:
            initialise(model.weights(), config.model, train.seed)
        else:
            start.tensors.load(model.weights())
            start.tensors.load(self.engine.optimizer_state() if start.progress.step else ())
        self.loader = Loader(job.layout, mesh.dp_rank, mesh.device)
        [self.peak_flops] = mesh.sum(torch.tensor([hardware.peak_flops(mesh.device, model.dtype)], device=mesh.device))

        state = {"context": start.context, "fingerprints": data.fingerprints}
        files = data.tokenizer.kept_files() if mesh.is_leader and config.checkpoint.enabled else {}
        self.saver = Saver(job, Team(world.timeout), report, state, files)
        self.last_save = time.monotonic()
        self.skips_in_a_row = 0

    def run(self, signals: list[int]) -> int:
        """Until the last step, or one after which any rank has `signals`. Returns that signal, or 0."""
        config, train, job = self.config, self.config.train, self.job
        batches = self.loader.training(
            self.data.training, train.batch_size, train.seed, range(self.progress.rows, job.rows)
        )
        last_good = None
        for step in range(self.progress.step + 1, job.last_step + 1):
            began = time.perf_counter()
            if config.model.dropout:
                # Each rank drops its own tokens. Seeding by step makes a resume exact with no generator to save.
                torch.manual_seed(hash((train.seed, step, self.mesh.rank)))
            lr, microbatches = learning_rate(config.optim, step, job.steps), next(batches)
            waited = time.perf_counter() - began
            with self._profiled(step):
                totals = self.engine.step(microbatches, lr, self.progress.updates, lambda: self._wishes(signals))
            metrics = self._advance(totals, lr, time.perf_counter() - began, waited)
            if totals.finite:
                last_good = microbatches
                self.saver.judge(healthy=True)

            stop_signal, save_wished = totals.wishes
            ending = bool(stop_signal) or step == job.last_step
            milestone = step % (config.checkpoint.keep_every or math.inf) == 0
            if config.checkpoint.enabled and (
                ending or save_wished or milestone or step % config.checkpoint.every == 0
            ):
                metrics.save_seconds = self._start_save(milestone)
            if step % config.eval.every == 0 or step == job.steps:
                metrics.val_loss, metrics.sample = self._validate(), self._sample()
            self.report.record(metrics)
            self._watch_skips(totals)
            if ending:
                self._finish(last_good or microbatches)
                return stop_signal if step < job.last_step else 0
        return 0

    def _wishes(self, signals: list[int]) -> list[int]:
        """Signals and clocks differ among ranks. What one wishes, all do."""
        minutes = self.config.checkpoint.minutes
        return [max(signals, default=0), minutes is not None and time.monotonic() - self.last_save >= 60 * minutes]

    def _advance(self, totals: Totals, lr: float, seconds: float, waited: float) -> Metrics:
        before, seq_len, batch_size = self.progress, self.config.data.seq_len, self.config.train.batch_size
        self.progress = Progress(
            step=before.step + 1,
            updates=before.updates + totals.finite,
            rows=min(before.rows + batch_size, self.job.rows),
            tokens=before.tokens + totals.targets,
        )
        tokens_per_s = batch_size * seq_len / seconds
        return Metrics(
            step=self.progress.step,
            loss=totals.loss,
            grad_norm=totals.grad_norm,
            lr=lr,
            tokens=self.progress.tokens,
            tokens_per_s=tokens_per_s,
            mfu=tokens_per_s * self.config.model.flops_per_token(seq_len) / self.peak_flops,
            peak_memory_bytes=max(totals.memory_by_stage),
            stage_memory_bytes=totals.memory_by_stage,
            data_seconds=waited,
        )

    def _start_save(self, milestone: bool) -> float:
        """Returns how long that held up training."""
        began, engine = time.monotonic(), self.engine
        self.saver.start(engine.model.weights(owned=True), engine.optimizer_state(owned=True), self.progress, milestone)
        self.last_save = time.monotonic()
        return self.last_save - began

    def _validate(self) -> float:
        return evaluate(self.engine.model, self.loader.validation(self.data.validation, self.config.eval.max_rows))[0]

    def _sample(self) -> str | None:
        if not self.sample:
            return None
        with decoding(self.engine.model) as decoder:
            return "".join(self.sample.stream(decoder))

    def _watch_skips(self, totals: Totals) -> None:
        self.skips_in_a_row = 0 if totals.finite else self.skips_in_a_row + 1
        if self.skips_in_a_row:
            self.report.say(f"step {self.progress.step}: the loss or its gradient is not finite. Update skipped.")
        if self.skips_in_a_row == MAX_SKIPS_IN_A_ROW:
            self._give_up(f"The loss or its gradient was not finite for {MAX_SKIPS_IN_A_ROW} steps in a row")

    def _finish(self, trial: Microbatches) -> None:
        """No step follows to judge the last save. A part of one does, while the save is being written."""
        if self.config.checkpoint.enabled:
            if not self.engine.has_finite_gradients(trial):
                self._give_up(f"After step {self.progress.step} the loss or its gradient is not finite")
            self.saver.judge(healthy=True)
            self.saver.wait()

    def _give_up(self, reason: str) -> None:
        self.saver.wait()
        optim = self.config.optim
        raise UserError(
            f"{reason}, and these weights are not saved. Lower optim.lr={optim.lr} or raise "
            f"optim.warmup_steps={optim.warmup_steps}; with run.dir={self.job.dir}, that goes on from its checkpoint."
        )

    @contextmanager
    def _profiled(self, step: int) -> Iterator[None]:
        if step != self.config.run.profile_step:
            yield
            return
        with torch.profiler.profile(record_shapes=True) as profile:
            yield
            torch.get_device_module(self.mesh.device).synchronize()
        folder = self.job.dir / "traces"
        folder.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(folder / f"step-{step}-rank-{self.mesh.rank}.json"))
