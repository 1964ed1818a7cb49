"""The ranks of a layout, and the process groups among them."""

from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DeviceMesh, ProcessGroup

from .layout import Layout


class Mesh:
    """Ranks are numbered along pp, dp, cp and tp, so that the busier an axis, the nearer its ranks.

    For the state, dp and cp are one axis, which is cut again into dp_replicate and dp_shard. A job with more ranks than
    the layout gets several meshes, which know nothing of each other.
    """

    def __init__(self, layout: Layout, device: torch.device, timeout: timedelta | None = None) -> None:
        ranks = torch.arange(dist.get_world_size()).view(-1, layout.ranks)
        groups: dict[object, object] = {(tuple(range(ranks.numel())),): dist.group.WORLD}

        # init_device_mesh would make the axes' groups too, but it takes no timeout.
        def along(grid: Tensor, axis: int) -> ProcessGroup:
            members = tuple(map(tuple, grid.movedim(axis, -1).flatten(0, -2).tolist()))
            # Each gloo group has a thread that wakes 100 times a second. Under NCCL, only separate groups overlap.
            if members not in groups or device.type != "cpu":
                groups[members] = dist.new_subgroups_by_enumeration(list(map(list, members)), timeout)[0]
            return cast(ProcessGroup, groups[members])

        self.device = device
        grid = ranks.view(len(ranks), layout.pp, layout.dp, layout.cp, layout.tp)
        state = ranks.view(len(ranks), layout.pp, -1, layout.dp_shard, layout.tp)
        self.everyone = along(ranks, 1) if len(ranks) > 1 else cast(ProcessGroup, dist.group.WORLD)
        self.rank, self.size = self.everyone.rank(), layout.ranks
        self.pp, self.cp, self.tp = along(grid, 1), along(grid, 3), along(grid, 4)
        self.dp_replicate, self.dp_shard = along(state, 2), along(state, 3)
        self.dp_rank = self.rank // (layout.cp * layout.tp) % layout.dp
        if self.dp_replicate.size() == 1:
            self.fsdp = DeviceMesh.from_group(self.dp_shard, device.type)
        else:
            copies = state[dist.get_rank() // self.size, self.pp.rank(), :, :, self.tp.rank()]
            names = "dp_replicate", "dp_shard"
            self.fsdp = DeviceMesh.from_group(
                [self.dp_replicate, self.dp_shard], device.type, copies, mesh_dim_names=names
            )

        by_stage = grid.flatten(2)
        self.stage = along(by_stage, 2)  # every rank that works on the same blocks
        # The first and the last stage, which hold the two copies of a tied embedding. None on other ranks.
        self.first_and_last = along(by_stage[:, [0, -1]], 1) if layout.pp > 1 else None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def reports_loss(self) -> bool:
        """True on one of the ranks that know each share of the loss."""
        return self.tp.rank() == 0 and self.pp.rank() == self.pp.size() - 1

    @property
    def reports_targets(self) -> bool:
        """True on one of the ranks that were given each row."""
        return self.reports_loss and self.cp.rank() == 0

    def sum(self, values: Tensor) -> list[float]:
        """Totals over all ranks, on the host: this waits for the device."""
        dist.all_reduce(values, group=self.everyone)
        return values.tolist()
