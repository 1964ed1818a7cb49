"""Weight gradients that bypass autograd, and are added straight into an fp32 `.grad`."""

from collections.abc import Callable

import torch
from torch import Tensor

Learn = Callable[[Tensor, Tensor, Tensor], None]  # (weight, output's gradient, input): sees to the weight's gradient


def gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad_dtype = torch.float32
        weight.grad = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)
    return weight.grad


@torch.no_grad()
def add_weight_gradient(weight: Tensor, output_gradient: Tensor, x: Tensor) -> None:
    """That of `F.linear(x, weight)`."""
    total = gradient_of(weight)
    if x.dtype == total.dtype:
        total.addmm_(output_gradient.T, x)
    elif total.is_cuda:
        torch.addmm(total, output_gradient.T, x, out_dtype=total.dtype, out=total)
    else:
        total += output_gradient.T @ x
