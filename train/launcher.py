"""What torchrun, `accelerate launch`, `deepspeed` and our own launchers tell a rank, and how it finds the others."""

import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch.distributed as dist

from ..model.errors import UserError

# Set by our launcher. Ranks that meet through a file need no TCP store, which would listen on every interface.
STORE_VARIABLE = "SHARDLINE_STORE_FILE"
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Place:
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int

    @classmethod
    def from_environment(cls) -> "Place":
        value = os.environ.get
        local_ranks = value("LOCAL_WORLD_SIZE", value("LOCAL_SIZE", 1))  # the second is the deepspeed launcher's
        return cls(int(value("RANK", 0)), int(value("WORLD_SIZE", 1)), int(value("LOCAL_RANK", 0)), int(local_ranks))

    @property
    def one_machine(self) -> bool:
        return self.ranks == self.local_ranks


def ignored_by_us() -> str:
    """A note, if `accelerate launch` was asked for more than to start ranks."""
    value = os.environ.get
    asked = [name for name in ("deepspeed", "fsdp", "megatron_lm") if value(f"ACCELERATE_USE_{name.upper()}") == "true"]
    asked += ["mixed_precision"] * (value("ACCELERATE_MIXED_PRECISION", "no") != "no")
    notes = [f"accelerate's {name} setting is not used: see `parallel` and `train.precision`." for name in asked]
    if value("ACCELERATE_USE_CPU", "").lower() == "true" and "WORLD_SIZE" not in os.environ:
        notes.append("`accelerate launch --cpu` starts one process, whatever --num_processes says. Use --multi_gpu.")
    return "".join(f"note: {note}\n" for note in notes)


def choose_interfaces(place: Place) -> None:
    """gloo would listen at the host name's address: on one machine that is too far, and on several often loopback."""
    if place.one_machine:
        if name := _interface_with(LOOPBACK):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
        return
    with suppress(KeyError, OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))  # finds the route, and sends nothing
        if (own := probe.getsockname()[0]) != LOOPBACK and (name := _interface_with(own)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _interface_with(address: str) -> str | None:
    return next(
        (name for name, own in psutil.net_if_addrs().items() if address in [each.address for each in own]), None
    )


def open_store(place: Place, timeout: timedelta) -> dist.Store:
    if place.ranks == 1:
        return dist.HashStore()
    if STORE_VARIABLE in os.environ:
        return dist.FileStore(os.environ[STORE_VARIABLE], place.ranks)
    if not {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
        raise UserError(f"WORLD_SIZE is {place.ranks}, but MASTER_ADDR or MASTER_PORT is unset. Start with torchrun.")
    if place.one_machine and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return _loopback_store(place, int(os.environ["MASTER_PORT"]), timeout)
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    return dist.PrefixStore(_fresh_prefix(store, place.rank, place.ranks, timeout), store)


def _loopback_store(place: Place, port: int, timeout: timedelta) -> dist.Store:
    if place.rank:
        return dist.TCPStore(LOOPBACK, port, place.ranks, timeout=timeout)
    try:
        listener = socket.create_server((LOOPBACK, port)).detach()
    except OSError as error:
        raise UserError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another.") from error
    return dist.TCPStore(LOOPBACK, port, place.ranks, is_master=True, timeout=timeout, master_listen_fd=listener)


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
