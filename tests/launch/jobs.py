"""Real jobs, running in the background in the workspace."""

import os
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ..commands import SMALL

ENDLESS = [*SMALL, "data.path=text.txt", "train.steps=100000", "optim.warmup_steps=5", "run.dir=run"]


class Job:
    def __init__(self, process, log):
        self.process, self.log, self.seen = process, log, set()

    def wait_for(self, condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.01)
        self.seen |= set(self.process.children(recursive=True))

    def wait_for_step(self, step):
        self.wait_for(lambda: steps_done() >= step)

    def rank(self, number):
        return next(child for child in self.process.children() if child.environ()["RANK"] == str(number))

    def end(self):
        """Its exit code, once no process of it is left."""
        code = self.process.wait(100)
        left = psutil.wait_procs(self.seen, timeout=1)[1]
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in left), left
        return code

    @property
    def output(self):
        return self.log.read_text()


@contextmanager
def running(*arguments, log=".output", python=(sys.executable, "-m"), **options):
    environment = os.environ | {"TMPDIR": os.getcwd()}  # a killed launcher cannot clear up
    with open(log, "w") as output:
        options = {"stdout": output, "stderr": output, "env": environment} | options
        job = Job(psutil.Popen([*python, *arguments], **options), Path(log))
    try:
        yield job
    finally:
        for process in (job.process, *job.seen):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def steps_done():
    file = Path("run/metrics.jsonl")
    return file.read_bytes().count(b"\n") if file.exists() else 0
