"""Packed documents on the CPU, one flash-attention call each, so that no time goes on pairs that a mask rules out.

These are custom operators because the loop depends on the data, which torch.compile cannot trace.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

# SDPA's own CPU kernels. Only these private names give the log-sum-exp that a separate backward call needs.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _each_document(documents: Tensor, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Views of [tokens, heads, ...] tensors as [1, heads, document, ...]."""
    for start, stop in pairwise(documents.tolist()):
        yield [tensor[None, start:stop].transpose(1, 2) for tensor in tensors]


def _empty_results(q: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def _empty_gradients(_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@torch.library.custom_op("shardline::document_attention", mutates_args=())
def document_attention(q: Tensor, k: Tensor, v: Tensor, documents: Tensor) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp."""
    results = _empty_results(q)
    for *inputs, out, lse in _each_document(documents, q, k, v, *results):
        for target, value in zip((out, lse), _flash(*inputs, is_causal=True), strict=True):
            target.copy_(value)
    return results


@torch.library.custom_op("shardline::document_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _empty_gradients(grad, q, k, v)
    for *inputs, dq, dk, dv in _each_document(documents, grad, q, k, v, out, lse, *gradients):
        for target, value in zip((dq, dk, dv), _flash_backward(*inputs, 0.0, True), strict=True):
            target.copy_(value)
    return gradients


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, documents = inputs
    ctx.save_for_backward(q, k, v, *output, documents)


def _backward(ctx: Any, grad: Tensor, _lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors), None


document_attention.register_fake(_empty_results)
document_attention.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(_empty_gradients)
