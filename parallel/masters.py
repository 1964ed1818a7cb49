"""Mixed precision for the parameters that FSDP does not hold: each is a rounding of an fp32 master."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .shards import Shard


def round_parameter(parameter: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    """Returns its master, which takes its gradients too: the compiler refuses a `.grad` of another dtype."""
    master, parameter.data = nn.Parameter(parameter.data), parameter.data.to(dtype)
    parameter.master = master  # pyright: ignore[reportAttributeAccessIssue]
    parameter.register_post_accumulate_grad_hook(_hand_over)
    return master


def master_of(weight: Tensor) -> Tensor:
    return getattr(weight, "master", weight)


@torch.no_grad()
def round_masters(shards: Sequence[Shard]) -> None:
    """Compute from now on with the weights as they are."""
    if masters := {shard.rounded: shard.parameter for shard in shards if shard.rounded is not None}:
        torch._foreach_copy_(list(masters), list(masters.values()))


def _hand_over(parameter: Tensor) -> None:
    master, gradient, parameter.grad = master_of(parameter), parameter.grad, None
    if gradient is not None:
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
