"""Two machines, as two network namespaces joined by a cable. Making them takes root and iproute2."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from ..commands import column, train_here
from .jobs import ENDLESS, running, steps_done

ADDRESSES = "10.77.0.1", "10.77.0.2"


@pytest.fixture(scope="module")
def machines():
    names = [f"shardline-{os.getpid()}-{number}" for number in range(2)]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    with ExitStack() as cleanup:
        try:
            for name in names:
                ip(f"netns add {name}")
                cleanup.callback(ip, f"netns delete {name}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("cannot make network namespaces")
        ip(f"link add cable netns {names[0]} type veth peer cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for words in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {words}")
        yield names


def machine(machines, number, *overrides, ranks=2, restarts=0, cwd=None):
    rendezvous = "--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400", f"--local-addr={ADDRESSES[number]}"
    # The namespaces share a host name, so torchrun cannot tell by itself which of them keeps the store.
    rendezvous += (f"--rdzv-conf=is_host={number == 0},keep_alive_interval=1",)
    options = "--nnodes=2", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}", *rendezvous
    arguments = "torch.distributed.run", *options, "-m", "shardline.train", *ENDLESS, *overrides
    python = "ip", "netns", "exec", machines[number], sys.executable, "-m"
    # A run in this process has chosen loopback.
    environment = {key: value for key, value in os.environ.items() if not key.endswith("_SOCKET_IFNAME")}
    # Without the second, torchrun tells a machine that comes back nothing of where the store is.
    environment |= {"TMPDIR": os.getcwd(), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    return running(*arguments, python=python, log=f".output{number}", cwd=cwd, env=environment)


def test_two_machines_match_one_process_and_outlive_the_loss_of_one(workspace, machines):
    settings = "parallel.hybrid=true", "parallel.cp=2", "parallel.zero=3", "checkpoint.every=3", "optim.lr=0.003"
    with machine(machines, 0, *settings, restarts=3) as first:
        with machine(machines, 1, *settings, restarts=3) as second:
            second.wait_for_step(8)
        lost_at = steps_done()
        with machine(machines, 1, *settings, restarts=3) as second:
            second.wait_for_step(lost_at + 8)
            first.wait_for_step(0)
    assert "on 4 CPU ranks" in first.output and "cp=2 dp=2 zero=3 zero_ranks=2" in first.output
    assert first.output.count("Resuming after step") == 1

    steps = lost_at + 8
    train_here(*ENDLESS, "optim.lr=0.003", "run.dir=alone", f"train.stop_at={steps}")
    assert column("run", "step")[:steps] == column("alone", "step")
    assert column("run", "loss")[:steps] == pytest.approx(column("alone", "loss"), abs=1e-4, rel=0)


@pytest.mark.parametrize(
    "both, second, message",
    [
        ("", "optim.lr=0.5", "The ranks disagree: optim.lr is None on rank 0 and 0.5 on rank 1."),
        ("run.dir={workspace}/run", "", "data.path=text.txt has other contents on rank 1 than on rank 0."),
        ("", "", "run.dir=run is not the same folder for rank 1 as for rank 0."),
        ("run.dir={workspace}/run parallel.tp=2", "", "parallel.tp=2 would reach across machines"),
    ],
    ids=["settings", "data", "storage", "tp"],
)
def test_machines_that_do_not_fit_together_stop_with_a_message(workspace, machines, both, second, message):
    Path("own").mkdir()
    shutil.copy("text.txt", "own")
    with open("own/text.txt", "a") as text:
        text.write("one more line")
    both = both.format(workspace=workspace).split()
    with (
        machine(machines, 0, *both, ranks=1) as one,
        machine(machines, 1, *both, *second.split(), ranks=1, cwd="own") as two,
    ):
        assert one.end() == two.end() == 1
    assert f"error: {message}" in one.output and f"error: {message}" in two.output
    assert not Path("run").exists()
