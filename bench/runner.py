"""Starts trainers as child processes and reads what they measured."""

import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardline.train.cpu_tuning import GLIBC_TUNABLES

from .job import Job

# What shardline's ranks get on a CPU, given to a peer from outside.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "GLIBC_TUNABLES": GLIBC_TUNABLES}
TUNED_SCHEDULER = ["chrt", "--batch", "0"]
LOCAL_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
}
TORCHRUN = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
PEER_MODULES = {
    "transformers": "with_accelerate",
    "liger": "with_accelerate",
    "deepspeed": "with_deepspeed",
    "torchtitan": "titan",
}


@dataclass(frozen=True)
class Outcome:
    metrics: list[dict[str, Any]]  # one entry per step
    error: str | None
    wall_seconds: float  # of the whole process
    tensor_bytes: int  # peak, on the rank where it is highest
    resident_bytes: int  # likewise


class Runner:
    """Keeps each run's command, log and metrics in a new folder beside `output`."""

    def __init__(self, output: Path, timeout: float) -> None:
        output.parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix=f"{output.stem}-", dir=output.parent)).resolve()
        self.timeout = timeout
        self.memory_counter = self.folder / "tensor_memory.so"
        source = Path(__file__).with_name("tensor_memory.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", self.memory_counter, source], check=True)

    def run(self, *jobs: Job) -> list[Outcome]:
        """Several jobs, of one peer and layout, share a process: that spares its start-up."""
        first = jobs[0]
        folder = Path(tempfile.mkdtemp(prefix=f"{first.trainer}-", dir=self.folder))
        run_dirs = [folder / f"run{index}" for index in range(len(jobs))]
        if first.trainer == "shardline":
            command = _shardline_command(first, run_dirs[0])
        else:
            command = TUNED_SCHEDULER * first.tuned + _peer_command(jobs, run_dirs)
        environment = os.environ | LOCAL_ONLY | (TUNED_ALLOCATOR if first.tuned else {})
        peaks = folder / "tensor_peaks"
        if first.device == "cpu":
            peaks.mkdir()
            environment |= {"LD_PRELOAD": str(self.memory_counter), "TENSOR_PEAK_DIR": str(peaks)}
            environment["CUDA_VISIBLE_DEVICES"] = ""  # torchtitan and DeepSpeed take a GPU if they see one

        log = folder / "log.txt"
        wall_seconds, resident_bytes = self._execute(command, environment, log)
        outcomes = []
        for job, run_dir in zip(jobs, run_dirs, strict=True):
            metrics = read_metrics(run_dir / "metrics.jsonl")
            if job.device == "cpu":
                tensor_bytes = [int(file.read_text() or 0) for file in peaks.iterdir()]
            else:
                tensor_bytes = [step["peak_memory_bytes"] for step in metrics]
            error = None if len(metrics) == job.steps else _explain(log, wall_seconds >= self.timeout)
            outcomes.append(Outcome(metrics, error, wall_seconds, max(tensor_bytes, default=0), resident_bytes))
        return outcomes

    def _execute(self, command: list[str], environment: dict[str, str], log: Path) -> tuple[float, int]:
        with log.open("w") as file:
            print(*command, file=file, flush=True)
            start = time.perf_counter()
            process = subprocess.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT)
        watchdog = threading.Timer(self.timeout, process.terminate)
        watchdog.daemon = True
        watchdog.start()
        _, process.returncode, usage = os.wait4(process.pid, 0)  # ru_maxrss: the largest of all its descendants
        watchdog.cancel()
        return time.perf_counter() - start, usage.ru_maxrss * 1024


def _shardline_command(job: Job, run_dir: Path) -> list[str]:
    shape = job.shape
    whole_val_rows = (len(np.load(job.data / "val.npy")) - 1) // shape.seq_len  # the ones that the peers evaluate
    config = {
        "model": shape.preset,
        "model.dim": shape.dim,
        "model.layers": shape.layers,
        "model.heads": shape.heads,
        "model.kv_heads": shape.kv_heads,
        "model.ffn_dim": shape.ffn_dim,
        "model.vocab_size": shape.vocab_size,
        "model.tie_embeddings": str(shape.tied).lower(),
        "model.dropout": 0.0,
        "data.path": job.data / "train",
        "data.val_path": job.data / "val",
        "data.tokenizer": job.data / "tokenizer",
        "data.cache_dir": job.data / "cache",
        "data.seq_len": shape.seq_len,
        "data.mask_documents": "false",
        "parallel.dp": job.layout.dp,
        "parallel.tp": job.layout.tp,
        "parallel.pp": job.layout.pp,
        "train.steps": job.steps,
        "train.batch_size": shape.rows,
        "train.precision": job.precision,
        "train.device": job.device,
        "train.seed": job.seed,
        "optim": job.optimizer,
        "optim.lr": job.lr,
        "optim.warmup_steps": job.warmup_steps,
        "eval.every": job.steps,
        "eval.max_rows": whole_val_rows if job.validate else job.layout.ranks,
        "checkpoint.enabled": "false",
        "run.dir": run_dir,
    }
    overrides = [f"{key}={value}" for key, value in config.items()]
    return [sys.executable, "-m", "shardline.launch", "train", *overrides, *job.overrides]


def _peer_command(jobs: tuple[Job, ...], run_dirs: list[Path]) -> list[str]:
    for job, run_dir in zip(jobs, run_dirs, strict=True):
        run_dir.mkdir()
        (run_dir / "job.pickle").write_bytes(pickle.dumps(job))
    module, ranks = PEER_MODULES[jobs[0].trainer], jobs[0].layout.ranks
    launcher = [*TORCHRUN, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    if module == "with_accelerate" and ranks == 1:
        launcher = []  # under torchrun it would pay for DDP
    return [sys.executable, *launcher, "-m", f"bench.peers.{module}", *map(str, run_dirs)]


def read_metrics(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def _explain(log: Path, timed_out: bool) -> str:
    text = log.read_text(errors="replace")
    # The first exception is the cause; later ones come from the other ranks and from torchrun.
    exception = re.search(r"\w+(Error|Exception): .*", text)
    reason = "timed out" if timed_out else exception[0] if exception else text.strip().splitlines()[-1]
    return f"{reason[:200]} (see {log})"
