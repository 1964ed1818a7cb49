"""What a rank stores of each parameter, as plain tensors for optimizers and checkpoints."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from ..model.parameters import Piece


@dataclass(eq=False)
class Shard:
    parameter: nn.Parameter
    pieces: list[Piece]
    in_block: bool
    # Groups whose ranks each hold a copy, and a part of its gradient. FSDP sees to the data-parallel one.
    shared_over: list[ProcessGroup]
    owned: bool  # true for exactly one of all the copies
    rounded: Tensor | None = field(default=None, kw_only=True)  # what is computed with, if `parameter` is its master

    @property
    def weight(self) -> Tensor:
        return _local(self.parameter)

    @property
    def gradient(self) -> Tensor:
        assert self.parameter.grad is not None
        return _local(self.parameter.grad)


def _local(tensor: Tensor) -> Tensor:
    """A GPU idles while the update looks these up, and the public `to_local` takes several times as long."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def sum_shared_gradients(shards: Sequence[Shard], device: torch.device) -> None:
    """One all-reduce per group."""
    by_group: dict[ProcessGroup, list[Tensor]] = defaultdict(list)
    for shard in shards:
        for group in shard.shared_over:
            by_group[group].append(shard.gradient)
    for group, gradients in by_group.items():
        if len(gradients) == 1 and gradients[0].device.type == device.type:
            dist.all_reduce(gradients[0], group=group)
            continue
        flat = torch.cat([gradient.flatten() for gradient in gradients]).to(device)
        dist.all_reduce(flat, group=group)
        for gradient, total in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(total.view_as(gradient))


def squared_gradient_norm(shards: Sequence[Shard], device: torch.device) -> Tensor:
    """This rank's part. Summed over all ranks, it counts each parameter once."""
    gradients = [shard.gradient for shard in shards if shard.owned]
    if all(gradient.is_cpu for gradient in gradients):
        # A CPU norm adds in sequence, and loses digits over millions of entries. Row by row it does not.
        gradients = [torch.linalg.vector_norm(gradient, dim=-1).double() for gradient in gradients]
    return torch.nn.utils.get_total_norm(gradients).to(device, torch.float64, non_blocking=True).square()
