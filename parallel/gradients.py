"""A linear layer's gradients without autograd. The weight's is added straight into an fp32 `.grad`."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .masters import master_of

type Learn = Callable[[Tensor, Tensor, Tensor], None]  # sees to a gradient, given (weight, output's gradient, input)
CPU_WEIGHT_ENTRIES = 2**20  # a CPU's bf16 matmuls take this much of a weight at a time, which stays in the cache


def gradient_of(weight: Tensor, new: Callable[..., Tensor] = torch.zeros) -> Tensor:
    weight = master_of(weight)
    if weight.grad is None:
        weight.grad_dtype = torch.float32
        weight.grad = new(weight.shape, dtype=torch.float32, device=weight.device)
    assert weight.grad is not None
    return weight.grad


@torch.no_grad()
def add_weight_gradient(weight: Tensor, output_gradient: Tensor, x: Tensor) -> None:
    """That of `F.linear(x, weight)`."""
    if x.dtype == torch.float32:
        gradient_of(weight).addmm_(output_gradient.T, x)
    elif x.is_cuda:
        total = gradient_of(weight)
        torch.addmm(total, output_gradient.T, x, out_dtype=total.dtype, out=total)
    else:
        add = Tensor.copy_ if master_of(weight).grad is None else Tensor.add_  # a new gradient need not be zeroed
        for rows, columns in _in_pieces(gradient_of(weight, torch.empty), output_gradient):
            add(rows, columns.T @ x)


def input_gradient(weight: Tensor, output_gradient: Tensor) -> Tensor:
    """That of `F.linear(x, weight)`."""
    if weight.dtype == torch.float32 or weight.is_cuda:
        return output_gradient @ weight
    total = torch.zeros(len(output_gradient), weight.shape[1], dtype=torch.float32)
    for rows, columns in _in_pieces(weight, output_gradient):
        total += columns @ rows
    return total


def _in_pieces(weight: Tensor, output_gradient: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    rows = max(CPU_WEIGHT_ENTRIES // weight.shape[1], 1024)
    return zip(weight.split(rows), output_gradient.split(rows, 1), strict=True)
