"""The life of one rank: check, join the others, train, leave."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..conf.schema import Config
from ..model.errors import UserError
from ..parallel.layout import Layout
from ..parallel.mesh import Mesh
from . import folder, hardware
from .checkpoint.resume import Start, find_start
from .checkpoint.store import remove_partial
from .data.rows import load_rows
from .data.tokenizer import load_tokenizer
from .job import STORE_VARIABLE, Job, check_cpu_compiler, check_gpus, checked_layout, make_job
from .report.reporter import reporting
from .trainer import Data, Trainer

T = TypeVar("T")


def run(config: Config) -> None:
    if STORE_VARIABLE in os.environ:
        hardware.die_with_parent()
    ranks, local_ranks = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    layout = checked_layout(config, ranks)
    device = torch.device(hardware.device_type(config.train.device))
    if device.type == "cuda":
        check_gpus(layout, local_ranks)
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    else:
        hardware.keep_freed_memory()
        if config.train.compile:
            check_cpu_compiler()

    tokenizer = load_tokenizer(config.data.tokenizer)
    job = make_job(config, layout, hardware.inspect(device, local_ranks), tokenizer.size)
    # Before the ranks meet: those that share a cache wait for its lock, which has no timeout.
    data = Data(tokenizer, *load_rows(config.data, tokenizer))

    with _process_group(device, ranks), ExitStack() as until_the_end:

        def claim() -> tuple[Job, Start]:
            until_the_end.enter_context(folder.lock(job.dir))
            start = find_start(job, data.fingerprints)  # first, so that a refused folder stays untouched
            remove_partial(job.dir)
            return job, start

        # The leader's job counts, because settings such as ${now:...} resolve differently on each rank.
        job, start = _from_leader(claim)
        _train(job, Mesh(job.layout, device), data, start)


def _train(job: Job, mesh: Mesh, data: Data, start: Start) -> None:
    done = start.progress.step
    if done >= job.last_step:
        if mesh.is_leader:
            limit = "train.steps" if done >= job.config.train.steps else "train.stop_at"
            print(f"This run has reached step {done} already. To go on, raise {limit} and give run.dir={job.dir}")
        return
    with reporting(job, done, mesh.is_leader) as report:
        report.say(_summary(job, mesh, data))
        if done:
            report.say(f"Resuming after step {done}. Changed settings: {start.changed_settings(job.config) or 'none'}.")
        with _explaining_out_of_memory(job.layout, mesh.rank):
            Trainer(job, mesh, data, start, report).run()
        if mesh.is_leader:
            (job.dir / folder.FINISHED).touch()
        report.say(f"Done at step {job.last_step}. The run is in {job.dir}")


@contextmanager
def _explaining_out_of_memory(layout: Layout, rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # A pipeline schedule wraps whatever its stage raises.
        if not any(isinstance(each, torch.OutOfMemoryError) for each in (error, error.__cause__)):
            raise
        raise UserError(
            f"Rank {rank} ran out of memory. Lower train.micro_batch_size={layout.micro_batch_size}, set "
            "parallel.recompute=full or parallel.zero=3, or raise parallel.tp or parallel.pp."
        ) from error


def _from_leader(decide: Callable[[], T]) -> T:
    """Runs on the leader alone. Every rank gets its result, or its UserError."""
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [decide()]
        except UserError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def _summary(job: Job, mesh: Mesh, data: Data) -> str:
    config, layout = job.config, job.layout
    epochs = config.train.steps * config.train.batch_size / len(data.training)
    return (
        f"Training {config.model.parameter_count:,} parameters on {hardware.describe(mesh.device, layout.ranks)}, "
        f"in {config.train.precision}{', compiled' if config.train.compile else ''}\n"
        f"  layout  tp={layout.tp} pp={layout.pp} dp={layout.dp} zero={layout.zero} "
        f"micro_batch_size={layout.micro_batch_size} recompute={layout.recompute}\n"
        f"  data    {data.training.stop:,} tokens; {config.train.steps:,} steps of {config.train.batch_size} x "
        f"{config.data.seq_len} make {epochs:.3g} epochs\n"
        f"  optim   {config.optim.name}, lr={config.optim.lr}\n"
        f"  run     {job.dir}"
    )


@contextmanager
def _process_group(device: torch.device, ranks: int) -> Iterator[None]:
    if ranks == 1:
        store = dist.HashStore()
    else:
        store = dist.FileStore(os.environ[STORE_VARIABLE], ranks) if STORE_VARIABLE in os.environ else None
    if ranks == int(os.environ.get("LOCAL_WORLD_SIZE", 1)) and Path("/sys/class/net/lo").exists():
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=int(os.environ.get("RANK", 0)), world_size=ranks)
    try:
        yield
    except BaseException:
        # Leaving would end the other ranks' collectives with tracebacks that bury the cause.
        if ranks == 1:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
