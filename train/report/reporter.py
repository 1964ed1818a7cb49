"""Sends a run's numbers to every place that shows them. Only the leading rank has a voice."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ...conf.convert import to_yaml
from ..folder import CONFIG, METRICS, PLOT
from ..job import Job
from .dashboard import Dashboard
from .display import Display
from .metrics import Metrics, MetricsFile
from .plot import plot_loss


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

    def say(self, message: str) -> None:
        self.display.say(message)

    def record(self, metrics: Metrics) -> None:
        self.file.write(metrics)
        self.display.show(metrics)
        if self.dashboard:
            self.dashboard.log(metrics)

    def flush(self) -> None:
        self.file.sync()
        plot_loss(self.dir / METRICS, self.dir / PLOT)


@contextmanager
def reporting(job: Job, steps_done: int, leader: bool) -> Iterator[Reporter]:
    if not leader:
        yield Reporter()
        return
    config = job.config
    (job.dir / CONFIG).write_text(to_yaml(config), encoding="utf-8")
    with (
        closing(Display(config.train.steps, config.train.batch_size * config.data.seq_len)) as display,
        closing(MetricsFile(job.dir / METRICS, steps_done)) as file,
    ):
        dashboard = Dashboard(config, job.dir, steps_done > 0, display.say) if config.wandb.project else None
        failed = True
        try:
            yield _Leader(job, display, file, dashboard)
            failed = False
        finally:
            if dashboard:
                dashboard.close(failed)
