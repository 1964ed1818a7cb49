"""Progress in the terminal: a live bar, or plain lines when the output is a file or a pipe."""

import sys
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from statistics import median

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from ..continuation import printable
from ..process import discard_output
from .metrics import Metrics

SECONDS_BETWEEN_LINES = 5


class _LastingConsole(Console):
    """The Ctrl-C that asks for a save also ends the `tee` that reads this. The save must still happen."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        discard_output()


class Display:
    def __init__(self, steps: int, tokens_per_step: int) -> None:
        self.steps = steps
        self.tokens_per_step = tokens_per_step
        self.recent_speeds: deque[float] = deque(maxlen=50)
        self.last_line = -float("inf")
        self.console = _LastingConsole(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.live = sys.stdout.isatty()
        status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        self.bar = Progress(status, BarColumn(None), console=self.console, transient=True, disable=not self.live)
        self.task = self.bar.add_task("starting", total=steps)
        if self.live:
            self.bar.start()

    def say(self, message: str) -> None:
        with suppress(OSError):  # a terminal that has been closed, or a log on a full disk
            self.console.print(printable(message))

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
        if metrics.sample is not None:
            self.say(f"step {metrics.step}/{self.steps}  sample: {metrics.sample}")

    def close(self) -> None:
        if self.live:
            with suppress(OSError):
                self.bar.stop()
