"""Collectives of activations, each paired with its backward. torch.compile traces through them."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

# Their public wrappers were renamed between torch 2.11 and 2.13. The operators were not.
_ops = torch.ops._c10d_functional
BY_ALL_TO_ALL = ("cpu",)  # the devices whose all-gather and reduce-scatter are built from that


def all_gather(shard: Tensor, group: ProcessGroup) -> Tensor:
    """Every rank's `shard`, joined along dim 0."""
    if group.size() == 1:
        return shard
    if shard.device.type in BY_ALL_TO_ALL:
        return _all_to_all(torch.cat([shard] * group.size()), group)
    return _ops.wait_tensor(_ops.all_gather_into_tensor(shard.contiguous(), group.size(), group.group_name))


def reduce_scatter(partial: Tensor, group: ProcessGroup) -> Tensor:
    """This rank's share, along dim 0, of the sum of every rank's `partial`."""
    if group.size() == 1:
        return partial
    if partial.device.type in BY_ALL_TO_ALL:
        return _all_to_all(partial, group).unflatten(0, (group.size(), -1)).sum(0)
    return _ops.wait_tensor(_ops.reduce_scatter_tensor(partial.contiguous(), "sum", group.size(), group.group_name))


def _all_to_all(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """On gloo this is several times as fast as all-gather and reduce-scatter."""
    splits = [len(tensor) // group.size()] * group.size()
    return _ops.wait_tensor(_ops.all_to_all_single(tensor.contiguous(), splits, splits, group.group_name))


class _GatherTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return all_gather(shard, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return reduce_scatter(grads[0], ctx.group), None


class _ScatterTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return reduce_scatter(partial, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return all_gather(grads[0], ctx.group), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shares: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _all_to_all(shares, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(grads[0], ctx.group), None


def exchange(shares: Tensor, group: ProcessGroup) -> Tensor:
    """From [ranks, ...], what this rank has for each, to what each has for this rank."""
    return cast(Tensor, _Exchange.apply(shares, group))


def gather_tokens(shard: Tensor, group: ProcessGroup) -> Tensor:
    """From this rank's tokens to all of them."""
    return cast(Tensor, _GatherTokens.apply(shard, group))


def gather_features(shard: Tensor, group: ProcessGroup) -> Tensor:
    """From [tokens, features] on each rank to [tokens, ranks, features]."""
    return gather_tokens(shard[None], group).transpose(0, 1)


def scatter_tokens(partial: Tensor, group: ProcessGroup) -> Tensor:
    """From partial sums for all tokens to whole sums for this rank's."""
    return cast(Tensor, _ScatterTokens.apply(partial, group))
