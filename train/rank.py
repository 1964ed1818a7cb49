"""The life of one rank: check, join the others, train, leave."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from ..conf.schema import Config
from ..model.errors import UserError
from ..parallel.mesh import Mesh
from . import hardware
from .checkpoint.resume import Start, find_start
from .data.rows import load_rows
from .data.tokenizer import load_tokenizer
from .job import STORE_VARIABLE, Job, check_cpu_compiler, check_gpus, degrees, make_job
from .report.reporter import reporting
from .trainer import Data, Trainer

T = TypeVar("T")


def run(config: Config) -> None:
    ranks, local_ranks = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    layout = degrees(config, ranks)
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
    # Before the ranks meet, so that no collective can time out while one of them tokenises.
    data = Data(tokenizer, *load_rows(config.data, tokenizer))

    with _process_group(device, ranks), ExitStack() as until_the_end:

        def claim() -> tuple[Job, Start]:
            until_the_end.enter_context(_lock(job.dir))
            return job, find_start(job, data.fingerprints)

        # The leader's job counts, because settings such as ${now:...} resolve differently on each rank.
        job, start = _from_leader(claim)
        _train(job, Mesh(job.layout, device), data, start)


def _train(job: Job, mesh: Mesh, data: Data, start: Start) -> None:
    done = start.progress.step
    if done >= job.last_step:
        if mesh.is_leader:
            print(f"{job.dir} has reached step {done} already. Raise train.steps, or choose another run.dir.")
        return
    with reporting(job, done, mesh.is_leader) as report:
        report.say(_summary(job, mesh, data))
        if done:
            report.say(f"Resuming after step {done}.")
        try:
            Trainer(job, mesh, data, start, report).run()
        except torch.OutOfMemoryError as error:
            layout = job.layout
            raise UserError(
                f"Rank {mesh.rank} ran out of memory. Lower train.micro_batch_size={layout.micro_batch_size}, set "
                "parallel.recompute=full or parallel.zero=3, or raise parallel.tp or parallel.pp."
            ) from error
        report.say(f"Done at step {job.last_step}. The run is in {job.dir}")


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
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=int(os.environ.get("RANK", 0)),
        world_size=ranks,
        device_id=device if on_gpu else None,
    )
    try:
        yield
    except BaseException:
        # Leaving would end the other ranks' collectives with tracebacks that bury the cause.
        if ranks == 1:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def _lock(run_dir: Path) -> AbstractContextManager[object]:
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        return FileLock(run_dir / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another job is using run.dir={run_dir}. Wait for it, or choose another run.dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to run.dir={run_dir}: {error.strerror}. Choose another.") from error
