"""The training loop."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from ..model.errors import UserError
from ..parallel.mesh import Mesh
from ..parallel.parallelize import parallelize
from . import hardware
from .checkpoint.resume import Start
from .checkpoint.store import save_checkpoint
from .data.loader import Loader
from .data.rows import Rows
from .data.tokenizer import Tokenizer
from .engine import Engine, Totals
from .job import Job
from .optim.schedule import learning_rate
from .report.metrics import Metrics
from .report.reporter import Reporter

MAX_SKIPS_IN_A_ROW = 5


@dataclass(frozen=True)
class Data:
    tokenizer: Tokenizer
    training: Rows
    validation: Rows

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"data.tokenizer": self.tokenizer.fingerprint, "data.path": self.training.corpus.fingerprint}


class Trainer:
    def __init__(self, job: Job, mesh: Mesh, data: Data, start: Start, report: Reporter) -> None:
        self.job, self.mesh, self.data, self.report = job, mesh, data, report
        config = self.config = job.config
        model = parallelize(
            config.model,
            job.layout,
            mesh,
            seq_len=config.data.seq_len,
            precision=config.train.precision,
            compile=config.train.compile,
        )
        self.engine = Engine(model, config.optim)
        start.load(self.engine, config)
        self.progress = replace(start.progress)
        self.loader = Loader(job.layout, mesh.dp_rank, mesh.device)
        [self.peak_flops] = mesh.sum(torch.tensor([hardware.peak_flops(mesh.device, model.dtype)], device=mesh.device))
        self.skips_in_a_row = 0

    def run(self) -> None:
        config, train, progress = self.config, self.config.train, self.progress
        batches = self.loader.training(self.data.training, train.batch_size, train.seed, progress.rows)
        clock = time.perf_counter()
        for step in range(progress.step + 1, self.job.last_step + 1):
            if config.model.dropout:
                # Each rank drops its own tokens. Seeding by step makes a resume exact with no generator to save.
                torch.manual_seed(hash((train.seed, step, self.mesh.rank)))
            lr = learning_rate(config.optim, step, train.steps)
            with self._profiled(step):
                totals = self.engine.step(next(batches), lr)
            now = time.perf_counter()
            metrics, clock = self._advance(totals, lr, seconds=now - clock), now

            evaluating = step % config.eval.every == 0 or step == train.steps
            saving = step % config.checkpoint.every == 0 or step == self.job.last_step
            if evaluating:
                metrics.val_loss = self.engine.evaluate(
                    self.loader.validation(self.data.validation, config.eval.max_rows)
                )
            self.report.record(metrics)
            self._watch_skips(totals)
            if saving:
                self._save()
            if evaluating or saving:
                clock = time.perf_counter()

    def _advance(self, totals: Totals, lr: float, seconds: float) -> Metrics:
        progress, seq_len, batch_size = self.progress, self.config.data.seq_len, self.config.train.batch_size
        progress.step += 1
        progress.updates = self.engine.updates
        progress.rows += batch_size
        progress.tokens += totals.targets
        tokens_per_s = batch_size * seq_len / seconds
        return Metrics(
            step=progress.step,
            loss=totals.loss,
            grad_norm=totals.grad_norm,
            lr=lr,
            tokens=progress.tokens,
            tokens_per_s=tokens_per_s,
            mfu=tokens_per_s * self.config.model.flops_per_token(seq_len) / self.peak_flops,
            peak_memory_bytes=max(totals.memory_by_stage),
            stage_memory_bytes=totals.memory_by_stage,
        )

    def _watch_skips(self, totals: Totals) -> None:
        self.skips_in_a_row = 0 if totals.finite else self.skips_in_a_row + 1
        if self.skips_in_a_row:
            self.report.say(f"step {self.progress.step}: the loss or its gradient is not finite. Update skipped.")
        if self.skips_in_a_row == MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"The loss or its gradient was not finite for {MAX_SKIPS_IN_A_ROW} steps in a row. "
                f"Lower optim.lr={self.config.optim.lr}, or raise optim.warmup_steps={self.config.optim.warmup_steps}."
            )

    def _save(self) -> None:
        self.report.flush()
        # While steps are being skipped the weights may be to blame, and must not displace a good checkpoint.
        if self.config.checkpoint.enabled and (not self.skips_in_a_row or self.progress.step == self.job.last_step):
            data = self.data
            save_checkpoint(
                self.job.dir, self.engine.state(), self.progress, self.config, data.tokenizer, data.fingerprints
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
