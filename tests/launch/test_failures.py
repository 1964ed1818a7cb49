"""What happens to real jobs: signals, kills, hangs and full disks. Each must end where an undisturbed run does."""

import resource
import signal
import subprocess
from pathlib import Path

import pytest

from shardline.train.checkpoint.store import saved_steps

from ..commands import TORCHRUN, column, python_module, train_on
from .jobs import ENDLESS, running, steps_done

LAUNCHER = ["shardline.launch", "train", *ENDLESS, "parallel.dp=2"]
BY_HAND = [*TORCHRUN, "--nproc-per-node=2"]


def check_that_it_goes_on_exactly(ranks):
    stop = f"train.stop_at={steps_done() + 2}"
    for run_dir in ("run", "whole"):
        train_on(ranks, 2, *ENDLESS, stop, f"run.dir={run_dir}")
    for key in ("step", "loss", "lr", "tokens"):
        assert column("run", key) == column("whole", key)


@pytest.mark.parametrize(
    "name, target",
    [("SIGTERM", "launcher"), ("SIGUSR1", "launcher"), ("SIGINT", "launcher"), ("SIGUSR1", 1), ("SIGTERM", "all")],
)
def test_a_signal_saves_one_step_on_all_ranks(workspace, ranks, name, target):
    number = signal.Signals[name]
    with running(*LAUNCHER) as job:
        job.wait_for_step(3)
        everyone = [job.process, job.rank(0), job.rank(1)]  # as when Slurm preempts a job
        for process in {"launcher": [job.process] * 2, 1: everyone[2:], "all": everyone}[target]:
            process.send_signal(number)
        assert job.end() == 128 + number
    assert saved_steps(Path("run")) == [steps_done()]
    assert job.output.endswith(f"Stopped by {name} after step {steps_done()}, and saved. The same command goes on.\n")
    check_that_it_goes_on_exactly(ranks)


def test_ctrl_c_saves_although_it_ends_the_reader_of_the_output(workspace):
    with running(*LAUNCHER, "parallel.dp=1", "eval.every=1", stdout=subprocess.PIPE) as job:
        job.wait_for_step(3)
        job.process.stdout.close()
        job.process.send_signal(signal.SIGINT)
        assert job.end() == 130
    assert (saved_steps(Path("run")), job.output) == ([steps_done()], "")


def test_torchrun_waits_for_the_save_too(workspace):
    with running(*BY_HAND, "-m", "shardline.train", *ENDLESS) as job:
        job.wait_for_step(3)
        job.process.terminate()
        job.end()
    assert saved_steps(Path("run")) == [steps_done()]


def test_torchrun_restarts_after_each_killed_rank(workspace, ranks):
    with running(*BY_HAND, "--max-restarts=2", "-m", "shardline.train", *ENDLESS, "checkpoint.every=3") as job:
        for victim in (1, 0):
            job.wait_for_step(steps_done() + 12)
            job.rank(victim).kill()
        job.wait_for_step(steps_done() + 12)
        job.process.kill()
        job.end()
    assert job.output.count("Resuming after step") == 2
    check_that_it_goes_on_exactly(ranks)


def test_a_killed_rank_ends_the_job_with_its_cause(workspace):
    with running(*LAUNCHER) as job:
        job.wait_for_step(3)
        job.rank(1).kill()
        assert job.end() == 1
    assert "Traceback" not in job.output
    assert "error: Rank 1 was ended by SIGKILL" in job.output and "parallel.recompute=full" in job.output


def test_a_rank_that_hangs_is_given_up(workspace):
    with running(*LAUNCHER, "parallel.dp=1", "parallel.pp=2", "parallel.timeout=8") as job:
        job.wait_for_step(3)
        silent = job.rank(1)
        silent.suspend()
        job.wait_for(lambda: "Rank 0 lost another rank" in job.output)
        silent.resume()  # which spares the test the 30 seconds that torchrun gives it
        assert job.end() == 1


def test_ranks_wait_out_a_preparation_that_takes_longer_than_the_timeout(workspace):
    slow = "import time, shardline.train.data.prepare as p; w = p.write_corpus\n"
    slow += "p.write_corpus = lambda *arguments: time.sleep(12) or w(*arguments)\n"
    Path("slow.py").write_text(slow + "import runpy; runpy.run_module('shardline.train', run_name='__main__')")
    python_module(*BY_HAND, "slow.py", *ENDLESS, "train.steps=2", "parallel.timeout=8")
    assert column("run", "step") == [1, 2]


def test_ranks_end_with_a_killed_launcher(workspace):
    with running(*LAUNCHER) as job:
        job.wait_for_step(3)
        job.process.kill()
        job.end()


def test_a_disk_that_is_full_for_a_while_loses_nothing(workspace, ranks):
    def limit_files_to(size):
        job.rank(0).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with running(*LAUNCHER, "checkpoint.every=40", stdout=subprocess.PIPE, text=True) as job:
        job.wait_for(lambda: saved_steps(Path("run")))
        limit_files_to(Path("run/metrics.jsonl").stat().st_size + 100)
        warnings = (line for line in job.process.stdout if line.startswith("warning"))
        assert "metrics.jsonl: File too large" in next(warnings)
        assert "could not be saved" in next(warnings)
        limit_files_to(resource.RLIM_INFINITY)
        job.wait_for(lambda: len(saved_steps(Path("run"))) == 2)

        limit_files_to(20_000)
        job.process.terminate()
        assert job.end() == 1
    assert job.output.endswith(f"the same command goes on from step {saved_steps(Path('run'))[-1]}.\n")
    check_that_it_goes_on_exactly(ranks)


def test_a_short_soak(workspace, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    assert "3 kills" in python_module("bench.soak", "--kills=3", "--most-ranks=2").stdout
