"""A rank takes its device and joins the others. Failures of either become messages."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ..conf.schema import Config
from ..model.errors import UserError, first_line
from ..parallel.layout import Layout
from . import hardware
from .job import check_gpus, degrees, less_memory
from .team import Team

# Set by our launcher. Ranks that meet through a file need no TCP store, which would listen on every interface.
STORE_VARIABLE = "SHARDLINE_STORE_FILE"
# Tokenising or downloading takes as long as it takes. A rank that dies meanwhile is noticed at once all the same.
PATIENCE = timedelta(days=20)


@dataclass(frozen=True)
class World:
    device: torch.device
    hardware: hardware.Hardware
    timeout: timedelta  # of every collective, once the work has begun
    team: Team  # for what comes before that


@contextmanager
def joining(config: Config) -> Iterator[World]:
    ranks, local_ranks = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device(hardware.device_type(config.train.device))
    if device.type == "cuda":
        check_gpus(degrees(config, ranks), local_ranks)
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    else:
        hardware.keep_freed_memory()
    if ranks == local_ranks and Path("/sys/class/net/lo").exists():
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")

    rank, timeout = int(os.environ.get("RANK", 0)), timedelta(seconds=config.parallel.timeout)
    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        dist.init_process_group(
            backend, store=_store(rank, ranks, timeout), rank=rank, world_size=ranks, timeout=timeout
        )
        yield World(device, hardware.inspect(device, local_ranks), timeout, Team(PATIENCE))
    except BaseException as error:
        # Leaving would end the other ranks' collectives with errors that bury the cause.
        if ranks == 1 and dist.is_initialized():
            dist.destroy_process_group()
        if any(isinstance(each, dist.DistError) or "gloo/transport" in str(each) for each in _causes(error)):
            cause = first_line(_causes(error)[-1]).rpartition("] ")[2].partition(". ")[0]
            raise UserError(
                f"Rank {rank} lost another rank, which has failed or been silent for "
                f"parallel.timeout={config.parallel.timeout:g} seconds. ({cause})"
            ) from error
        raise
    dist.destroy_process_group()


@contextmanager
def explaining_out_of_memory(layout: Layout) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        kinds = torch.OutOfMemoryError, MemoryError
        if not any(isinstance(each, kinds) or "can't allocate memory" in str(each) for each in _causes(error)):
            raise
        raise UserError(f"Rank {dist.get_rank()} ran out of memory. {less_memory(layout)}") from error


def _causes(error: BaseException) -> list[BaseException]:
    """A pipeline schedule wraps whatever its stage raises."""
    return [error, error.__cause__] if error.__cause__ and isinstance(error, RuntimeError) else [error]


def _store(rank: int, ranks: int, timeout: timedelta) -> dist.Store:
    if ranks == 1:
        return dist.HashStore()
    if STORE_VARIABLE in os.environ:
        return dist.FileStore(os.environ[STORE_VARIABLE], ranks)
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    return dist.PrefixStore(_fresh_prefix(store, rank, ranks, timeout), store)


def _fresh_prefix(store: dist.Store, rank: int, ranks: int, timeout: timedelta) -> str:
    """After a restart, torchrun's store still holds the addresses of the dead ranks, and the new ones would dial those.

    Its count of restarts differs among machines. So each rank asks under a new name, and the leader answers.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    if rank:
        store.set(f"asking/{rank}", name)
        prefix = store.get(f"answer/{name}").decode()
        store.add(f"answered/{prefix}", 1)
        return prefix
    while store.add(f"answered/{name}", 0) < ranks - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("Not every rank has started.")
        for asking in store.multi_get([f"asking/{other}" for other in range(1, ranks)]):
            store.set(f"answer/{asking.decode()}", name)
        time.sleep(0.01)
    return name
