"""Causal attention within documents on the CPU, a tile of queries at a time.

SDPA's CPU kernel skips nothing that a document mask rules out, and the causal half only in steps of 512 keys. So each
tile calls it on just the keys from its document's or window's start to its own end. That loop depends on the data,
and torch.compile sees it as two custom operators. They compute in fp32: the kernel's bf16 backward pass is slow.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

TILE = 64

# SDPA's own kernels. Only these private names give the log-sum-exp that a separate backward call needs.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def attend_on_cpu(q: Tensor, k: Tensor, v: Tensor, seq_len: int, window: int, documents: Tensor | None) -> Tensor:
    """Arguments and result are [tokens, heads, head_dim]."""
    # Whole rows have the same tiles, and share each call. Documents are taken one by one, from a single long row.
    rows = len(q) // seq_len if documents is None else 1
    out, _ = _attention(*(_folded(heads, k.shape[1], rows) for heads in (q, k, v)), window, documents)
    return out


def _folded(heads: Tensor, kv_heads: int, rows: int) -> Tensor:
    """[kv_heads, rows, tokens x group, head_dim]. Queries that share a key head count as more queries of that head."""
    return heads.reshape(rows, len(heads) // rows, kv_heads, -1, heads.shape[2]).movedim(2, 0).flatten(2, 3)


def _tiles(q: Tensor, k: Tensor, window: int, documents: Tensor | None) -> Iterator[tuple[Any, Any, Tensor]]:
    """For folded tensors: the index of each tile's queries and keys, and its mask."""
    group = q.shape[2] // k.shape[2]
    masks = _last_tile_mask(window, group)
    for first, end in pairwise([0, k.shape[2]] if documents is None else documents.tolist()):
        for start in range(first, end, TILE):
            oldest, stop = max(first, start - window + 1), min(start + TILE, end)
            mask = masks[: (stop - start) * group, window - (start - oldest) : window + stop - start]
            every = slice(None)
            yield (every, every, slice(start * group, stop * group)), (every, every, slice(oldest, stop)), mask


@lru_cache(maxsize=4)
def _last_tile_mask(window: int, group: int) -> Tensor:
    """For a tile that has `window` keys before it."""
    hidden = torch.full((TILE, window + TILE), -torch.inf, dtype=torch.float32)
    return (hidden.triu(window + 1) + hidden.tril()).repeat_interleave(group, dim=0)


def _empty_results(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The output is not folded, so that the next layer saves this same tensor for its backward pass."""
    kv_heads, rows, tokens, head_dim = k.shape
    out = q.new_empty(rows * tokens, kv_heads * (q.shape[2] // tokens), head_dim)
    return out, q.new_empty(q.shape[:3], dtype=torch.float32)


def _zero_gradients(_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_zeros(k.shape, dtype=torch.float32), v.new_zeros(v.shape, dtype=torch.float32)


@torch.library.custom_op("shardline::cpu_attention", mutates_args=())
def _attention(q: Tensor, k: Tensor, v: Tensor, window: int, documents: Tensor | None) -> tuple[Tensor, Tensor]:
    (out, lse), folded = _empty_results(q, k), q.new_empty(q.shape)
    q, k, v = q.float(), k.float(), v.float()
    for queries, keys, mask in _tiles(q, k, window, documents):
        folded[queries], lse[queries] = _flash(q[queries], k[keys], v[keys], attn_mask=mask)
    by_token = folded.unflatten(2, (k.shape[2], -1)).movedim(0, 2)
    out.view(by_token.shape).copy_(by_token)
    return out, lse


@torch.library.custom_op("shardline::cpu_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Tensor | None, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = _zero_gradients(grad, q, k, v)
    grad, out = (_folded(heads, *k.shape[:2]) for heads in (grad, out))
    grad, q, k, v, out = (tensor.float() for tensor in (grad, q, k, v, out))
    for queries, keys, mask in _tiles(q, k, window, documents):
        inputs = grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries]
        dq[queries], tile_dk, tile_dv = _flash_backward(*inputs, 0.0, False, attn_mask=mask)
        dk[keys].add_(tile_dk)
        dv[keys].add_(tile_dv)
    return dq, dk, dv


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, ctx.window, documents = inputs
    ctx.save_for_backward(q, k, v, *output, documents)


def _backward(ctx: Any, grad: Tensor, _lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    dq, dk, dv = _gradients(grad, *ctx.saved_tensors, ctx.window)
    return dq, dk.to(dq.dtype), dv.to(dq.dtype), None, None


_attention.register_fake(_empty_results)
_attention.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(_zero_gradients)
