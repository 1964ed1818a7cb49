"""Running shardline as users do."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from unittest import mock

import torch.distributed as dist

from shardline.conf.entry import run_command
from shardline.train import rank
from shardline.train.launcher import STORE_VARIABLE

SMALL = [
    "model.dim=32",
    "model.layers=2",
    "model.ffn_dim=64",
    "data.seq_len=32",
    "train.batch_size=8",
    "train.compile=false",
    "train.precision=fp32",
    "train.device=cpu",
    "eval.max_rows=7",
    "train.steps=6",
]
TORCHRUN = ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def in_process(command, *arguments):
    """A user's mistake comes out as SystemExit with the message."""
    with mock.patch.object(sys, "argv", ["shardline", *map(str, arguments)]):
        run_command(command)


def compose(*arguments):
    configs = []
    in_process(configs.append, *arguments)
    return configs[0]


def python_module(*arguments, succeed=True):
    result = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, timeout=600)
    assert (result.returncode == 0) == succeed, result.stdout + result.stderr
    return result


def shardline(*arguments, succeed=True):
    return python_module("shardline.launch", *arguments, succeed=succeed)


def metrics(run_dir):
    with open(f"{run_dir}/metrics.jsonl") as lines:
        return [json.loads(line) for line in lines]


def column(run_dir, key):
    return [record.get(key) for record in metrics(run_dir)]


def printed_by(command, capsys, *arguments):
    capsys.readouterr()
    in_process(command.run, "train.device=cpu", *arguments)
    return capsys.readouterr().out


def train_here(*arguments):
    """One rank, in this process: no start-up cost."""
    in_process(rank.run, *SMALL, "data.path=text.txt", *arguments)


def train_on(ranks, count, *arguments, succeed=True, command=train_here):
    """On processes of the pool, which spares their start-up. Gives each rank's error message."""
    with tempfile.TemporaryDirectory() as folder:
        messages = ranks.run(count, "cpu", _train_as_rank, os.getcwd(), f"{folder}/store", command, arguments)
    assert [message is None for message in messages] == [succeed] * count, messages
    return messages


def _train_as_rank(device, workspace, store, command, arguments):
    place = {"RANK": str(dist.get_rank())} | dict.fromkeys(
        ("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(dist.get_world_size())
    )
    dist.barrier()  # or a slower rank would still be connecting
    dist.destroy_process_group()
    with chdir(workspace), mock.patch.dict(os.environ, place | {STORE_VARIABLE: store, "HOME": workspace}):
        try:
            command(*arguments)
        except SystemExit as error:
            return error.code
