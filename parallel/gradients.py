"""Weight gradients that bypass autograd, and are added straight into an fp32 `.grad`."""

from collections.abc import Callable

import torch
from torch import Tensor

Learn = Callable[[Tensor, Tensor, Tensor], None]  # (weight, output's gradient, input): sees to the weight's gradient

CPU_PRODUCT_ENTRIES = 2**19  # a CPU's bf16 matmul cannot add to fp32, so it makes pieces that stay in the cache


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
        rows = max(CPU_PRODUCT_ENTRIES // x.shape[1], 256)
        for part, columns in zip(total.split(rows), output_gradient.split(rows, 1), strict=True):
            part += columns.T @ x
