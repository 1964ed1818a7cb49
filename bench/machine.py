"""The hardware: its name, its best precision and its matmul ceiling. As a program, prints the ceiling as JSON."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

CPU_CORES = 2


@dataclass(frozen=True)
class Machine:
    name: str
    matmul_flops: float  # measured, per core or GPU
    datasheet_flops: float | None


def default_precision(device: str) -> str:
    """Without bf16 instructions a CPU emulates them, many times slower than fp32."""
    return "bf16" if device == "cuda" or re.search(r"\b(avx512_|amx_)?bf16\b", _cpuinfo()) else "fp32"


def confine(device: str) -> None:
    """Gives every process started from now on the same CPU resources: one core and one thread per rank."""
    if device == "cpu":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CPU_CORES])
        os.environ["OMP_NUM_THREADS"] = "1"


def measure(device: str, precision: str) -> Machine:
    """Runs in a child, so that this process holds neither GPU memory nor a resident set that runs would inherit."""
    command = [sys.executable, "-m", "bench.machine", device, precision]
    return Machine(*json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def typical(measured: list[Machine]) -> Machine:
    return replace(measured[0], matmul_flops=statistics.median(each.matmul_flops for each in measured))


def _cpuinfo() -> str:
    return Path("/proc/cpuinfo").read_text()


def _time_matmul(device: str, precision: str) -> tuple[str, float, float | None]:
    import torch

    from shardline.train.hardware import published_flops

    size, repeats = (8192, 10) if device == "cuda" else (2048, 1)
    a, b, out = torch.randn(3, size, size, device=device).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    seconds = []
    for _ in range(9):
        start = time.perf_counter()
        for _ in range(repeats):
            torch.mm(a, b.T, out=out)
        torch.get_device_module(device).synchronize()
        seconds.append((time.perf_counter() - start) / repeats)
    cpu = "".join(re.findall(r"model name\s*: (.*)", _cpuinfo())[:1]) or "CPU"
    name = torch.cuda.get_device_name() if device == "cuda" else cpu
    return name, 2 * size**3 / min(seconds), published_flops(name)


if __name__ == "__main__":
    print(json.dumps(_time_matmul(*sys.argv[1:])))
