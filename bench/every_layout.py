"""One rank's part in timing every valid layout of two ranks."""

import gc
import os
import sys
import time
from contextlib import suppress
from itertools import count, product

import torch
import torch.distributed as dist

from shardline.conf.entry import run_command
from shardline.conf.schema import Config
from shardline.model.batch import Batch
from shardline.model.errors import UserError
from shardline.model.spec import divisors
from shardline.parallel.layout import STAGES_PER_RANK, Layout
from shardline.parallel.mesh import Mesh
from shardline.parallel.parallelize import parallelize
from shardline.parallel.validity import check_layout
from shardline.train.cpu_tuning import keep_freed_memory, schedule_as_batch
from shardline.train.data.loader import Microbatches
from shardline.train.engine import Engine
from shardline.train.planning import overrides_of, workload_of

FIRST_STEPS, FINALISTS, FINAL_TURNS = 2, 3, 3


def time_all(rank: int, folder: str, settings: list[str], chosen: list[str]) -> dict[str, list[float]]:
    """Tokens/s of each step, by overrides. The fastest few and the `chosen` one then run again, turn by turn."""
    configs: list[Config] = []
    sys.argv[1:] = [*settings, "optim=adamw"]
    run_command(configs.append)
    config, device = configs[0], torch.device(configs[0].train.device)
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    keep_freed_memory()
    schedule_as_batch()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    stores = (dist.FileStore(f"{folder}/{number}", 2) for number in count())
    torch._dynamo.config.automatic_dynamic_shapes = False  # each layout gets the kernels that it would get alone
    torch._dynamo.config.recompile_limit = 256

    layouts = {" ".join(overrides_of(layout)): layout for layout in _valid_layouts(config)}

    def timed(name: str, steps: int) -> list[float]:
        # Anew for each, or the threads of hundreds of idle groups would slow the later ones.
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=next(stores), rank=rank, world_size=2
        )
        speeds = _speeds(config, layouts[name], device, steps)
        dist.broadcast_object_list(speeds)
        dist.destroy_process_group()
        gc.collect()
        gc.freeze()
        return speeds

    speeds = {name: timed(name, FIRST_STEPS) for name in layouts}
    finalists = sorted(speeds, key=lambda name: -max(speeds[name]))[:FINALISTS]
    again: dict[str, list[float]] = {name: [] for name in (*finalists, " ".join(chosen))}
    for name in list(again) * FINAL_TURNS:
        again[name] += timed(name, 3)
    return speeds | again


def _valid_layouts(config: Config) -> list[Layout]:
    """Without recomputation, which only adds work."""
    grids = [{"tp": 2}, *({"pp": 2, "schedule": schedule} for schedule in STAGES_PER_RANK)]
    grids += [{axis: 2, "zero": zero} for axis in ("dp", "cp") for zero in range(4)]
    work, valid = workload_of(config, config.train.precision, config.train.device), []
    for size, grid in product(divisors(config.train.batch_size), grids):
        with suppress(UserError):
            check_layout(layout := Layout(micro_batch_size=size, **grid), work, local_ranks=2)
            valid.append(layout)
    return valid


def _speeds(config: Config, layout: Layout, device: torch.device, steps: int) -> list[float]:
    spec, train, seq_len = config.model, config.train, config.data.seq_len
    model = parallelize(workload_of(config, train.precision, train.device), layout, Mesh(layout, device))
    for _, values in model.weights():
        values.normal_(std=0.02)
    text = torch.randint(spec.vocab_size, (layout.microbatches(train.batch_size), 2, layout.micro_batch_size, seq_len))
    engine, batches, speeds = (
        Engine(model, config.optim),
        Microbatches.of([Batch.of(*pair) for pair in text], device),
        [],
    )
    for step in range(1 + steps):
        began = time.perf_counter()
        engine.step(batches, 1e-5, step)
        speeds.append(train.batch_size * seq_len / (time.perf_counter() - began))
    return speeds[1:]
