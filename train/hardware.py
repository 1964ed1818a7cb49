"""The machine that a rank runs on."""

import os
import platform
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import psutil
import torch

from ..model.errors import UserError

# Dense bf16 FLOP/s from NVIDIA's data sheets, by a part of the device's name. The first match counts.
PUBLISHED_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}


@dataclass(frozen=True)
class Hardware:
    """The same on every rank of a job."""

    device_type: str
    fast_bf16: bool
    has_fp8: bool
    memory_per_rank: int


def device_type(setting: str) -> str:
    if setting == "cuda" and not torch.cuda.device_count():
        raise UserError("train.device=cuda, but PyTorch sees no GPU. Set train.device=cpu, or install a CUDA build.")
    return setting if setting != "auto" else "cuda" if torch.cuda.device_count() else "cpu"


def inspect(device: torch.device, local_ranks: int) -> Hardware:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return Hardware("cuda", gpu.major >= 8, (gpu.major, gpu.minor) >= (8, 9), gpu.total_memory)
    features = torch.cpu.get_capabilities()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    fast_bf16 = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return Hardware("cpu", fast_bf16, has_fp8=False, memory_per_rank=memory // local_ranks)


def cores() -> int:
    """Those that this process may run on."""
    return min(psutil.cpu_count(logical=False) or 1, len(psutil.Process().cpu_affinity() or ()) or 1)


@contextmanager
def on_all_cores() -> Iterator[None]:
    """For work that one process does alone."""
    threads = torch.get_num_threads()
    torch.set_num_threads(cores())
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def inference_precision(setting: str, hardware: Hardware) -> str:
    """On a CPU, exact results are worth more than what bf16 would save."""
    if setting == "auto":
        return "bf16" if hardware.device_type == "cuda" and hardware.fast_bf16 else "fp32"
    return "bf16" if setting == "fp8" else setting


def require_memory(needed: float, hardware: Hardware, advice: str) -> None:
    """Before trying: on a CPU, the kernel would kill the process without a word."""
    if needed > hardware.memory_per_rank:
        raise UserError(
            f"This model needs over {needed / 2**30:,.0f} GiB of memory on each rank, and a rank has "
            f"{hardware.memory_per_rank / 2**30:,.0f}. {advice}"
        )


def describe(device: torch.device, ranks: int) -> str:
    kind = f"{torch.cuda.get_device_name(device)} GPU" if device.type == "cuda" else "CPU rank"
    return f"{ranks} {kind}{'s' if ranks > 1 else ''}"


def peak_memory(device: torch.device) -> int:
    """Bytes of tensors on a GPU; resident bytes of the process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def published_flops(device_name: str) -> float | None:
    return next((flops for name, flops in PUBLISHED_FLOPS.items() if name in device_name), None)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What MFU is a share of: the published rate where we know it, else that of a matmul timed now."""
    on_gpu = device.type == "cuda"
    if on_gpu and dtype == torch.bfloat16 and (published := published_flops(torch.cuda.get_device_name(device))):
        return published
    size = 4096 if on_gpu else 512
    matrix = torch.rand(size, size, device=device, dtype=dtype)
    (matrix @ matrix)[0, 0].item()  # the first call sets the library up
    times = [time.perf_counter()]
    while times[-1] - times[0] < 0.1:
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter())
    return 2 * size**3 / min(end - start for start, end in pairwise(times))  # others are busy starting too
