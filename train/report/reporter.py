"""Sends a run's numbers to every place that shows them. Only the leading rank has a voice."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ...conf.convert import to_yaml
from ..disk import replace_file
from ..folder import CONFIG, METRICS, PLOT
from ..job import Job
from .dashboard import Dashboard
from .display import Display
from .metrics import Metrics, MetricsFile
from .plot import plot_loss

SECONDS_BETWEEN_PLOTS = 120  # drawing one holds up every rank


class Reporter:
    """That of the other ranks."""

    def say(self, message: str) -> None: ...

    def record(self, metrics: Metrics) -> None: ...

    def flush(self) -> None:
        """Put what was recorded on disk, before a checkpoint claims those steps."""


class _Leader(Reporter):
    def __init__(self, job: Job, display: Display, file: MetricsFile, dashboard: Dashboard | None) -> None:
        self.dir = job.dir
        self.display = display
        self.file = file
        self.dashboard = dashboard
        self.last_plot = time.monotonic()
        self.failing: set[str] = set()

    def say(self, message: str) -> None:
        self.display.say(message)

    def record(self, metrics: Metrics) -> None:
        record = metrics.record()
        with self._surviving_failure(METRICS):
            self.file.write(record)
        self.display.show(metrics)
        if self.dashboard:
            self.dashboard.log(record)
        if metrics.val_loss is not None and time.monotonic() - self.last_plot >= SECONDS_BETWEEN_PLOTS:
            self.plot()

    def flush(self) -> None:
        self.file.sync()

    def plot(self) -> None:
        with self._surviving_failure(PLOT):
            plot_loss(self.dir / METRICS, self.dir / PLOT)
        self.last_plot = time.monotonic()

    @contextmanager
    def _surviving_failure(self, name: str) -> Iterator[None]:
        """A disk may be full for a moment only. Stopping would lose every step since the last checkpoint."""
        try:
            yield
            self.failing.discard(name)
        except OSError as error:
            if name not in self.failing:
                self.say(f"warning: cannot write {self.dir / name}: {error.strerror}. It will be tried again.")
            self.failing.add(name)


@contextmanager
def reporting(job: Job, steps_done: int, leader: bool) -> Iterator[Reporter]:
    if not leader:
        yield Reporter()
        return
    config = job.config
    replace_file(job.dir / CONFIG, to_yaml(config).encode())
    with (
        closing(Display(job.steps, job.work.step_tokens)) as display,
        closing(MetricsFile(job.dir / METRICS, steps_done)) as file,
    ):
        dashboard = Dashboard(config, job.dir, file, steps_done, display.say) if config.wandb.project else None
        reporter, failed = _Leader(job, display, file, dashboard), True
        try:
            yield reporter
            failed = False
            reporter.plot()
        finally:
            if dashboard:
                dashboard.close(failed)
