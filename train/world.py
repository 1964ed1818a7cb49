"""A rank takes its device and joins the others. Failures of either become messages."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from ..conf.schema import Config
from ..model.errors import UserError, first_line
from ..parallel.layout import Layout
from . import hardware
from .agreement import require_same_settings
from .cpu_tuning import keep_freed_memory, schedule_as_batch
from .job import check_gpus, checked_layout, degrees, less_memory
from .launcher import Place, choose_interfaces, open_store
from .team import Team

# Tokenising or downloading takes as long as it takes. A rank that dies meanwhile is noticed at once all the same.
PATIENCE = timedelta(days=20)


@dataclass(frozen=True)
class World:
    place: Place
    device: torch.device
    hardware: hardware.Hardware
    timeout: timedelta  # of every collective, once the work has begun
    team: Team  # for what comes before that

    def layout(self, config: Config) -> Layout:
        """Checked on every machine, since they may differ in size."""
        return self.team.each(lambda: checked_layout(config, self.place.ranks, self.place.local_ranks))[0]


@contextmanager
def joining(config: Config) -> Iterator[World]:
    place, device = Place.from_environment(), torch.device(hardware.device_type(config.train.device))
    rank, ranks, timeout = place.rank, place.ranks, timedelta(seconds=config.parallel.timeout)
    if device.type == "cuda":
        check_gpus(degrees(config, ranks), place.local_ranks)
        device = torch.device("cuda", place.local_rank)
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()
        schedule_as_batch()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // place.local_ranks, 1))
    choose_interfaces(place)

    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        dist.init_process_group(backend, store=open_store(place, timeout), rank=rank, world_size=ranks, timeout=timeout)
        team = Team(PATIENCE)
        require_same_settings(team, config)
        yield World(place, device, hardware.inspect(device, place.local_ranks), timeout, team)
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
