"""Other people's launchers, on one machine."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ..commands import SMALL, column, python_module, train_here
from .jobs import ENDLESS, running, steps_done

SCRIPT = Path(__file__).parents[2] / "launch/slurm.sbatch"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def assert_matches_one_process(steps):
    train_here(*ENDLESS, "run.dir=alone", f"train.stop_at={steps}")
    assert column("run", "loss")[:steps] == pytest.approx(column("alone", "loss"), abs=1e-4, rel=0)


def deepspeed():
    options = "--num_gpus=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"
    return ["deepspeed.launcher.runner", *options, "--module", "shardline.train"]


@pytest.mark.parametrize("launcher", [lambda: ["shardline.launch", "train"], deepspeed], ids=["ours", "deepspeed"])
def test_one_machine_listens_on_loopback_only(workspace, launcher):
    with running(*launcher(), *ENDLESS, "parallel.tp=2") as job:
        job.wait_for_step(5)
        sockets = [each for process in (job.process, *job.seen) for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert_matches_one_process(5)


@pytest.mark.parametrize("own", [None, "glibc.malloc.arena_max=2"])
def test_cpu_ranks_are_tuned_unless_the_user_has_done_so(workspace, monkeypatch, own):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    if own:
        monkeypatch.setenv("GLIBC_TUNABLES", own)
    with running("shardline.launch", "train", *ENDLESS, "train.device=cpu") as job:
        job.wait_for_step(1)
        # Some versions of glibc cut the variable at its first colon, where others look it up.
        assert job.rank(0).environ()["GLIBC_TUNABLES"].split(":")[0] == (own or "glibc.malloc.hugetlb=1")
        assert os.sched_getscheduler(job.rank(0).pid) == os.SCHED_BATCH


def test_accelerate_starts_the_ranks_and_nothing_more(workspace):
    options = "--multi_gpu", "--num_processes=2", "--mixed_precision=bf16", f"--main_process_port={free_port()}"
    result = python_module("accelerate.commands.launch", *options, "-m", "shardline.train", *ENDLESS, "train.stop_at=4")
    assert "on 2 CPU ranks, in fp32" in result.stdout and "mixed_precision setting is not used" in result.stdout
    assert_matches_one_process(4)


def test_accelerate_on_cpus_starts_one_process_and_is_told_on(workspace):
    options = "--cpu", "--num_processes=2"
    result = python_module(
        "accelerate.commands.launch", *options, "-m", "shardline.train", *SMALL, "data.path=text.txt"
    )
    assert "starts one process, whatever --num_processes says" in result.stdout


SRUN = """#!/bin/bash
while [[ $1 != bash ]]; do shift; done
for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task "$@" & done
wait -n; code=$?; wait; exit $code
"""
SCONTROL = '#!/bin/bash\nif [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> asked; fi\n'


def test_the_slurm_script_requeues_itself_only_at_its_time_limit(workspace, monkeypatch):
    """With stand-ins for srun and scontrol."""
    for name, text in {"srun": SRUN, "scontrol": SCONTROL}.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    slurm = {"JOB_ID": "7", "JOB_NODELIST": "here", "NTASKS": "2", "NTASKS_PER_NODE": "2"}
    environment = os.environ | {f"SLURM_{key}": value for key, value in slurm.items()}
    environment |= {"PATH": f"{workspace}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment |= {"MASTER_PORT": str(free_port())}
    command = ["bash", str(SCRIPT), *ENDLESS, "wandb.name=it's $(touch ran) a name"]

    with running(*command, python=(), env=environment) as job:
        job.wait_for_step(3)
        for task in job.process.children()[0].children():
            task.send_signal(signal.SIGUSR1)
        assert job.end() == 138
    stop = steps_done() + 2
    subprocess.run([*command, f"train.stop_at={stop}"], env=environment, check=True)
    assert Path("asked").read_text() == "requeue 7\n" and not Path("ran").exists()
    assert column("run", "step") == list(range(1, stop + 1))


def test_a_time_limit_before_the_first_step_does_not_ask_for_a_requeue(workspace):
    slow = "import time, shardline.train.data.prepare as p; p.write_corpus = lambda *_: time.sleep(90)\n"
    Path("slow.py").write_text(slow + "import runpy; runpy.run_module('shardline.train', run_name='__main__')")
    with running("slow.py", *ENDLESS, python=[sys.executable], env=os.environ | {"SLURM_PROCID": "0"}) as job:
        job.wait_for(lambda: "Tokenising" in job.output)
        job.process.send_signal(signal.SIGUSR1)
        assert job.end() == 1
    assert "Slurm's time limit came before the first step" in job.output
