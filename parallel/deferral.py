"""Splits a backward pass in two for the zero-bubble schedule: first all that the stage before waits for, and later the
matrices' gradients.

torch makes that split by running autograd twice, which repeats a compiled block's whole backward pass. Here it runs
once, with the matrices detached. Each linear layer hands out its input and its output's gradient, as the "gradients"
of two empty slots. To the compiler these are ordinary results, so it neither overwrites nor reorders them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..model.layers import Linear, Projection
from ..model.transformer import Transformer
from .gradients import Learn
from .vocabulary import FusedHead


class Product(NamedTuple):
    """A weight's gradient that has yet to be computed."""

    owner: nn.Module  # the block or the head
    weight: Tensor
    output_gradient: Tensor
    x: Tensor


def split_linear_layers(stage: Transformer) -> None:
    """Before tensor parallelism wraps them, so that what is put off needs no communication."""
    for module in stage.modules():
        if isinstance(module, Linear):
            module.split = _SplitProjection(module.project)  # pyright: ignore[reportArgumentType]
            module.project = cast(_SplitProjection, module.split).project


def defer_products(stage: Transformer, put_off: Callable[[Product], None], tp: int) -> None:
    """After FSDP, whose hooks must have gathered the weights before ours see them."""

    def learn_later(owner: nn.Module) -> Learn:
        return lambda *operands: put_off(Product(owner, *operands))

    for block in stage.blocks.values():
        block.register_forward_pre_hook(partial(_open_slots, learn_later(block), tp))
    if isinstance(stage.head, FusedHead):
        stage.head.learn = learn_later(stage.head)


def _open_slots(learn: Learn, tp: int, block: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    for name, module in block.named_modules():
        if isinstance(module, Linear):
            x = inputs[3] if name == "cross.kv" else inputs[0]
            cast(_SplitProjection, module.split).slots = _Collect.apply(module.weight, len(x) * tp, learn)


class _SplitProjection:
    def __init__(self, inner: Projection) -> None:
        self.inner = inner
        self.slots: Any = ()

    def project(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return cast(Tensor, _HandOut.apply(self.inner(x, weight.detach(), bias), x.detach(), *self.slots))


class _HandOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, output_slot: Tensor, x_slot: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        return grads[0], None, grads[0], ctx.saved_tensors[0]


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: int, learn: Learn) -> tuple[Tensor, ...]:
        ctx.weight, ctx.learn = weight, learn
        return tuple(weight.new_empty(()).expand(tokens, features) for features in weight.shape)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, None]:
        ctx.learn(ctx.weight, *grads)
        return None, None, None
