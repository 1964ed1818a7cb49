"""The ranks of a layout, and the process groups among them."""

from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DeviceMesh, ProcessGroup

from .layout import Layout


class Mesh:
    """Axes pp, dp_replicate, dp_shard and tp. TP comes last, so that its busy ranks are neighbours."""

    def __init__(self, layout: Layout, device: torch.device, timeout: timedelta | None = None) -> None:
        # init_device_mesh would make the axes' groups too, but it takes no timeout.
        def own_group(groups: Tensor) -> ProcessGroup:
            return cast(ProcessGroup, dist.new_subgroups_by_enumeration(groups.tolist(), timeout)[0])

        self.device = device
        self.rank = dist.get_rank()
        self.size = layout.ranks
        grid = torch.arange(layout.ranks).view(layout.pp, -1, layout.dp_shard, layout.tp)
        along_axes = (own_group(grid.movedim(axis, -1).flatten(0, -2)) for axis in range(grid.ndim))
        self.pp, self.dp_replicate, self.dp_shard, self.tp = along_axes
        self.dp_rank = self.dp_replicate.rank() * layout.dp_shard + self.dp_shard.rank()
        if self.dp_replicate.size() == 1:
            self.fsdp = DeviceMesh.from_group(self.dp_shard, device.type)
        else:
            replicas, names = grid[self.pp.rank(), :, :, self.tp.rank()], ("dp_replicate", "dp_shard")
            groups = [self.dp_replicate, self.dp_shard]
            self.fsdp = DeviceMesh.from_group(groups, device.type, replicas, mesh_dim_names=names)

        by_stage = grid.flatten(1)
        self.stage = own_group(by_stage)  # every rank that works on the same blocks
        # The first and the last stage, which hold the two copies of a tied embedding. None on other ranks.
        self.first_and_last = own_group(by_stage[[0, -1]].T) if layout.pp > 1 else None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def speaks_for_replica(self) -> bool:
        """True on one of the ranks that know a replica's loss."""
        return self.tp.rank() == 0 and self.pp.rank() == self.pp.size() - 1

    def sum(self, values: Tensor) -> list[float]:
        """Totals over all ranks, on the host: this waits for the device."""
        dist.all_reduce(values)
        return values.tolist()
