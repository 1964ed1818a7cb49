"""Measures this machine for the planner. That takes about a second, and is kept, so that a choice does not waver."""

import hashlib
import json
import platform
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from ..conf.schema import Config
from ..model.attention import Mask, attend
from ..model.layers import Block
from ..model.spec import ModelSpec
from ..parallel.cluster import Device
from ..parallel.speed import ATTAINED_BANDWIDTH
from . import hardware

MOST_CPU_RANKS = 8  # each is a process with its own torch, so more would cost memory and start-up for little
GPU_LATENCY, GPU_BLOCK_SECONDS = Device.latency, Device.block_seconds  # these take a whole job to measure
# gloo's collectives beside a bare socket: how many messages' time a hop takes, and what share of its rate they reach.
GLOO_OVERHEAD, GLOO_EFFICIENCY = 20, 0.6


def measured(given: Device, config: Config, local_ranks: int | None) -> Device:
    """`given`, with whatever it leaves at 0 filled in."""
    device = torch.device(hardware.device_type(config.train.device))
    on_gpu, cores = device.type == "cuda", hardware.cores()
    own = torch.cuda.device_count() if on_gpu else config.cluster.gpus or min(cores, MOST_CPU_RANKS)
    ranks = local_ranks or given.per_machine or own
    machine = hardware.inspect(device, ranks)
    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"

    key = hashlib.sha256(repr((platform.node(), name, cores, machine.fast_bf16, torch.__version__)).encode())
    file = Path(config.data.cache_dir).expanduser() / f"machine-{key.hexdigest()[:16]}.json"
    try:
        rates = json.loads(file.read_bytes())
    except (OSError, ValueError):
        rates = _measure(device, machine)
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(rates, indent=2), encoding="utf-8")
    if not on_gpu:  # the ranks share out what the whole processor does
        rates |= {key: rates[key] / ranks for key in ("bf16_flops", "fp32_flops", "memory_bandwidth")}
    rates |= {"memory": machine.memory_per_rank, "per_machine": ranks}
    missing = {key: value for key, value in rates.items() if not getattr(given, key)}
    return replace(given, name=f"{name}{'' if on_gpu else ' rank'}", type=device.type, **missing)


def _measure(device: torch.device, machine: hardware.Hardware) -> dict[str, float]:
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if machine.fast_bf16 else torch.float32
    with hardware.on_all_cores():
        peak, fp32 = (hardware.peak_flops(device, each) for each in (dtype, torch.float32))
        source, target = torch.ones(2, 2**28 if on_gpu else 2**24, device=device)
        rates = {
            "bf16_flops": peak * machine.fast_bf16,
            "fp32_flops": fp32,
            "fp8_flops": 2 * peak * machine.has_fp8,
            "memory_bandwidth": 2 * source.nbytes / _seconds(device, lambda: target.copy_(source)) / ATTAINED_BANDWIDTH,
            "matmul_efficiency": min(_matmul_flops(device, dtype) / peak, 1),
            "attention_efficiency": min(_attention_flops(device, dtype) / peak, 1),
        }
    if not on_gpu:
        return rates | _loopback() | {"block_seconds": _block_seconds(device)}
    other = torch.empty_like(source, device=torch.cuda.device_count() - 1)
    link = source.nbytes / _seconds(device, lambda: source.copy_(other)) / ATTAINED_BANDWIDTH
    return rates | {"link_bandwidth": link, "latency": GPU_LATENCY, "block_seconds": GPU_BLOCK_SECONDS}


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def _matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    dim = 4096 if device.type == "cuda" else 512
    x, weight = (torch.randn(2 * dim, dim, device=device, dtype=dtype, requires_grad=True) for _ in range(2))
    gradient = torch.randn(2 * dim, 2 * dim, device=device, dtype=dtype)
    return 24 * dim**3 / _seconds(device, lambda: (x @ weight.T).backward(gradient))


def _attention_flops(device: torch.device, dtype: torch.dtype) -> float:
    tokens, heads = (8192, 32) if device.type == "cuda" else (1024, 4)
    q, k, v = (torch.randn(tokens, count, 64, device=device, dtype=dtype) for count in (heads, heads // 2, heads // 2))
    for each in (q, k, v):
        each.requires_grad_()
    seconds = _seconds(device, lambda: attend(q, k, v, Mask(tokens, None, tokens)).backward(q.detach()))
    return 6 * heads * 64 * tokens**2 / seconds


def _block_seconds(device: torch.device) -> float:
    """Of a block that has next to no arithmetic."""
    block, x = Block(ModelSpec(dim=8, ffn_dim=8)), torch.zeros(2, 8, requires_grad=True)
    return _seconds(device, lambda: block(x, Mask(2, None, 2), None).sum().backward())


def _loopback() -> dict[str, float]:
    """gloo's ranks talk over TCP. In a collective all send at once, so one core both sends and receives."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as near:
        far, chunk, cpu = listener.accept()[0], bytearray(2**15), torch.device("cpu")

        def pass_on(size: int, times: int) -> None:
            for _ in range(times):
                near.sendall(memoryview(chunk)[:size])
                far.recv_into(chunk, size, socket.MSG_WAITALL)

        with far:
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            bandwidth = 256 * len(chunk) / _seconds(cpu, lambda: pass_on(len(chunk), 256))
            message = _seconds(cpu, lambda: pass_on(1, 256)) / 256
    return {"link_bandwidth": GLOO_EFFICIENCY * bandwidth / ATTAINED_BANDWIDTH, "latency": GLOO_OVERHEAD * message}
