"""FSDP's collectives as direct messages between ranks. gloo's own stage their data through extra full-size copies."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def _shift(send: Tensor, receive: Tensor, distance: int, group: ProcessGroup) -> None:
    """Send to the rank `distance` ahead, and receive from the one as far behind."""
    receiving = dist.irecv(receive, group=group, group_src=(group.rank() - distance) % group.size())
    dist.send(send, group=group, group_dst=(group.rank() + distance) % group.size())
    assert receiving
    receiving.wait()


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class DirectAllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, async_op: bool = False
    ) -> None:
        shares = output_tensor.chunk(group.size())
        shares[group.rank()].copy_(input_tensor)
        for distance in range(1, group.size()):
            _shift(input_tensor, shares[group.rank() - distance], distance, group)


class DirectReduceScatter(_Collective):
    """Always sums."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, op: object, async_op: bool = False
    ) -> None:
        shares = input_tensor.chunk(group.size())
        own = shares[group.rank()]
        for distance in range(1, group.size()):
            _shift(shares[(group.rank() + distance) % group.size()], output_tensor, distance, group)
            if distance < group.size() - 1:
                own += output_tensor
        output_tensor += own
