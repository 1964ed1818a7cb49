"""The training loop."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from ..model.errors import UserError
from ..parallel.decoder import decoding
from ..parallel.mesh import Mesh
from . import hardware
from .checkpoint.saver import Saver
from .checkpoint.store import set_aside_diverged
from .continuation import Continuation
from .data.dataset import Data
from .data.loader import Loader, Microbatches
from .engine import Engine, Totals, evaluate
from .job import Job, Progress
from .optim.schedule import learning_rate
from .report.metrics import Metrics
from .report.reporter import Reporter
from .start import Start
from .team import Team
from .world import World

MAX_SKIPS_IN_A_ROW = 5


class Trainer:
    def __init__(self, job: Job, world: World, data: Data, start: Start, report: Reporter) -> None:
        self.job, self.data, self.report, self.progress = job, data, report, start.progress
        self.team, self.unrecorded = world.team, start.unrecorded
        config = self.config = job.config
        self.sample = Continuation(data.tokenizer, config, start.context) if config.eval.sample else None
        mesh = self.mesh = Mesh(job.layout, world.device, world.timeout)
        self.engine = Engine.of(job, mesh, start.tensors)
        if start.tensors and start.progress.step:
            start.tensors.load(self.engine.optimizer_state())
        self.loader = Loader(job.layout, mesh.dp_rank, mesh.device)
        own_peak = hardware.peak_flops(mesh.device, self.engine.model.dtype)
        [self.peak_flops] = mesh.sum(torch.tensor([own_peak], device=mesh.device))

        state = {"run_id": start.run_id, "context": start.context, "fingerprints": data.fingerprints}
        files = data.tokenizer.kept_files() if mesh.is_leader and config.checkpoint.enabled else {}
        self.saver = Saver(job, self.engine, Team(world.timeout), report, state, files)
        self.last_save = time.monotonic()
        self.skips_in_a_row = 0
        self.trial: Microbatches | None = None  # the last that gave finite gradients

    def run(self, signals: list[int]) -> int:
        """Until the last step, or one after which any rank has `signals`. Returns that signal, or 0."""
        job, train = self.job, self.config.train
        draws = range(self.progress.rows, job.rows)
        batches = self.loader.training(self.data.training, train.batch_size, train.seed, draws)
        with closing(self.saver):
            if self.unrecorded:
                self._record(self.unrecorded)
            while self.progress.step < job.last_step:
                metrics, (stop_signal, save_wished) = self._step(batches, signals)
                ending = bool(stop_signal) or metrics.step == job.last_step
                sound = self._save_if_due(metrics, ending, bool(save_wished))
                self._record(metrics)
                self._watch_skips(metrics)
                if ending and not sound:
                    self._give_up(f"After step {metrics.step} the loss or its gradient is not finite")
                if stop_signal and metrics.step < job.last_step:
                    return stop_signal
        return 0

    def _step(self, batches: Iterator[Microbatches], signals: list[int]) -> tuple[Metrics, list[int]]:
        config, step, began = self.config, self.progress.step + 1, time.perf_counter()
        if config.model.dropout:
            # Each rank drops its own tokens. Seeding by step makes a resume exact with no generator to save.
            torch.manual_seed(hash((config.train.seed, step, self.mesh.rank)))
        lr, microbatches = learning_rate(config.optim, step, self.job.steps), next(batches)
        waited = time.perf_counter() - began
        with self._profiled(step):
            totals = self.engine.step(microbatches, lr, self.progress.updates, lambda: self._wishes(signals))
        if totals.finite:
            self.saver.judge(totals.loss)
        if totals.finite or not self.trial:
            self.trial = microbatches
        return self._advance(totals, lr, time.perf_counter() - began, waited), totals.wishes

    def _wishes(self, signals: list[int]) -> list[int]:
        """Signals and clocks differ among ranks. What one wishes, all do."""
        minutes = self.config.checkpoint.minutes
        return [max(signals, default=0), minutes is not None and time.monotonic() - self.last_save >= 60 * minutes]

    def _advance(self, totals: Totals, lr: float, seconds: float, waited: float) -> Metrics:
        before, work, batch_size = self.progress, self.job.work, self.config.train.batch_size
        self.progress = Progress(
            step=before.step + 1,
            updates=before.updates + totals.finite,
            rows=min(before.rows + batch_size, self.job.rows),
            tokens=before.tokens + totals.targets,
        )
        tokens_per_s = (self.progress.rows - before.rows) * work.row_tokens / seconds
        return Metrics(
            step=self.progress.step,
            loss=totals.loss,
            grad_norm=totals.grad_norm,
            lr=lr,
            tokens=self.progress.tokens,
            tokens_per_s=tokens_per_s,
            mfu=tokens_per_s * work.flops_per_token / self.peak_flops,
            peak_memory_bytes=max(totals.memory_by_stage),
            stage_memory_bytes=totals.memory_by_stage,
            data_seconds=waited,
        )

    def _save_if_due(self, metrics: Metrics, ending: bool, wished: bool) -> bool:
        """False if the weights are found to be ruined."""
        settings, began = self.config.checkpoint, time.monotonic()
        milestone = metrics.step % (settings.keep_every or math.inf) == 0
        if not (settings.enabled and (ending or wished or milestone or metrics.step % settings.every == 0)):
            return True
        self.saver.start(self.progress, metrics.record(), milestone)
        self.last_save = time.monotonic()
        metrics.save_seconds = self.last_save - began

        urgent = ending or self.saver.on_last_chance
        if urgent or self._validates(metrics.step):
            # The next step would judge this save too late, or never. A part of an earlier one does it now.
            assert self.trial
            totals = self.engine.try_out(self.trial)
            if not totals.finite:
                return False
            self.saver.judge(totals.loss)
        if urgent:
            self.saver.wait(must_succeed=True)
        return True

    def _validates(self, step: int) -> bool:
        return step % self.config.eval.every == 0 or step == self.job.steps

    def _record(self, metrics: Metrics) -> None:
        if self._validates(metrics.step):
            passes = self.loader.validation(self.data.validation, self.config.eval.max_rows)
            metrics.val_loss, _ = evaluate(self.engine.model, passes)
            if self.sample and math.isfinite(metrics.val_loss):
                with decoding(self.engine.model) as decoder:
                    metrics.sample = "".join(self.sample.stream(decoder))
        self.report.record(metrics)

    def _watch_skips(self, metrics: Metrics) -> None:
        self.skips_in_a_row = 0 if math.isfinite(metrics.loss + metrics.grad_norm) else self.skips_in_a_row + 1
        if self.skips_in_a_row:
            self.report.say(f"step {metrics.step}: the loss or its gradient is not finite. Update skipped.")
        if self.skips_in_a_row == MAX_SKIPS_IN_A_ROW:
            self._give_up(f"The loss or its gradient was not finite for {MAX_SKIPS_IN_A_ROW} steps in a row")

    def _give_up(self, reason: str) -> None:
        self.saver.wait(must_succeed=False)
        optim, sound = self.config.optim, self.team.from_leader(lambda: set_aside_diverged(self.job.dir))
        raise UserError(
            f"{reason}, and these weights are not saved. Lower optim.lr={optim.lr} or raise "
            f"optim.warmup_steps={optim.warmup_steps}, and give "
            + (f"run.dir={self.job.dir} to go on from step {sound}." if sound else "a new run.dir.")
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
