"""The ranks of a layout, and the process groups among them."""

from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, init_device_mesh

from .layout import Layout


class Mesh:
    """Axes pp, dp_replicate, dp_shard and tp. TP comes last, so that its busy ranks are neighbours."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.device = device
        self.rank = dist.get_rank()
        self.size = layout.ranks
        axes = {"pp": layout.pp, "dp_replicate": layout.dp // layout.dp_shard, "dp_shard": layout.dp_shard}
        grid = init_device_mesh(device.type, (*axes.values(), layout.tp), mesh_dim_names=(*axes, "tp"))
        self.pp, self.dp_replicate, self.dp_shard, self.tp = map(grid.get_group, (*axes, "tp"))
        self.dp_rank = self.dp_replicate.rank() * layout.dp_shard + self.dp_shard.rank()
        self.fsdp = grid["dp_replicate", "dp_shard"] if self.dp_replicate.size() > 1 else grid["dp_shard"]

        by_stage = torch.arange(layout.ranks).view(layout.pp, -1)
        self.stage = _own_group(by_stage)  # every rank that works on the same blocks
        # The first and the last stage, which hold the two copies of a tied embedding. None on other ranks.
        self.first_and_last = _own_group(by_stage[[0, -1]].T) if layout.pp > 1 else None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> list[float]:
        """Totals over all ranks, on the host: this waits for the device."""
        dist.all_reduce(values)
        return values.tolist()


def _own_group(groups: Tensor) -> ProcessGroup:
    return cast(ProcessGroup, dist.new_subgroups_by_enumeration(groups.tolist())[0])
