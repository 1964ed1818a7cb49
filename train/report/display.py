"""Progress in the terminal: a live bar, or plain lines when the output is a file or a pipe."""

import sys
import time
from collections import deque
from datetime import timedelta
from statistics import median

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from .metrics import Metrics

SECONDS_BETWEEN_LINES = 5


class Display:
    def __init__(self, steps: int, tokens_per_step: int) -> None:
        self.steps = steps
        self.tokens_per_step = tokens_per_step
        self.recent_speeds: deque[float] = deque(maxlen=50)
        self.last_line = -float("inf")
        self.console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.live = sys.stdout.isatty()
        status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        self.bar = Progress(status, BarColumn(None), console=self.console, transient=True, disable=not self.live)
        self.task = self.bar.add_task("starting", total=steps)
        if self.live:
            self.bar.start()

    def say(self, message: str) -> None:
        self.console.print(message)

    def show(self, metrics: Metrics) -> None:
        self.recent_speeds.append(metrics.tokens_per_s)
        left = (self.steps - metrics.step) * self.tokens_per_step / median(self.recent_speeds)
        status = (
            f"step {metrics.step}/{self.steps}  loss {metrics.loss:.4f}  {metrics.tokens_per_s:,.0f} tokens/s  "
            f"MFU {metrics.mfu:.0%}  {metrics.peak_memory_bytes / 2**30:.1f} GiB"
        )
        if len(self.recent_speeds) > 2:  # the first step compiles, and says nothing about the others
            status += f"  {timedelta(seconds=round(left))} left"
        self.bar.update(self.task, description=status, completed=metrics.step)
        validated = metrics.val_loss is not None
        if not self.live and (validated or time.monotonic() - self.last_line >= SECONDS_BETWEEN_LINES):
            self.say(status)
            self.last_line = time.monotonic()
        if validated:
            self.say(f"step {metrics.step}/{self.steps}  val_loss {metrics.val_loss:.4f}")

    def close(self) -> None:
        if self.live:
            self.bar.stop()
