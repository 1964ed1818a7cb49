"""Causal attention within documents on the CPU, a tile of queries at a time.

SDPA's CPU kernel skips nothing that a document mask rules out, and the causal half only in steps of 512 keys. So each
tile calls it on just the keys from its document's or window's start to its own end. That loop depends on the data,
and torch.compile sees it as two custom operators.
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
    # Queries that share a key head count as more queries of that head, which makes for larger matmuls.
    folded = q.unflatten(1, (k.shape[1], -1)).transpose(0, 1).flatten(1, 2)
    # Whole rows have the same tiles, and share each call. Documents are taken one by one, from a single long row.
    rows = len(q) // seq_len if documents is None else 1
    by_row = (heads.unflatten(1, (rows, -1)) for heads in (folded, k.transpose(0, 1), v.transpose(0, 1)))
    out, _ = _attention(*by_row, window, documents)
    return out.flatten(1, 2).unflatten(1, (len(q), -1)).transpose(0, 1).flatten(1, 2)


def _tiles(q: Tensor, k: Tensor, window: int, documents: Tensor | None) -> Iterator[tuple[Any, Any, Tensor]]:
    """For tensors of [kv_heads, rows, tokens, ...]: the index of each tile's queries and keys, and its mask."""
    group = q.shape[2] // k.shape[2]
    masks = _last_tile_mask(window, group, q.dtype)
    for first, end in pairwise([0, k.shape[2]] if documents is None else documents.tolist()):
        for start in range(first, end, TILE):
            oldest, stop = max(first, start - window + 1), min(start + TILE, end)
            mask = masks[: (stop - start) * group, window - (start - oldest) : window + stop - start]
            every = slice(None)
            yield (every, every, slice(start * group, stop * group)), (every, every, slice(oldest, stop)), mask


@lru_cache(maxsize=4)
def _last_tile_mask(window: int, group: int, dtype: torch.dtype) -> Tensor:
    """For a tile that has `window` keys before it."""
    hidden = torch.full((TILE, window + TILE), -torch.inf, dtype=dtype)
    return (hidden.triu(window + 1) + hidden.tril()).repeat_interleave(group, dim=0)


def _empty_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)


def _zero_gradients(_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_zeros(k.shape, dtype=torch.float32), v.new_zeros(v.shape, dtype=torch.float32)


@torch.library.custom_op("shardline::cpu_attention", mutates_args=())
def _attention(q: Tensor, k: Tensor, v: Tensor, window: int, documents: Tensor | None) -> tuple[Tensor, Tensor]:
    out, lse = _empty_results(q)
    for queries, keys, mask in _tiles(q, k, window, documents):
        out[queries], lse[queries] = _flash(q[queries], k[keys], v[keys], attn_mask=mask)
    return out, lse


@torch.library.custom_op("shardline::cpu_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Tensor | None, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = _zero_gradients(grad, q, k, v)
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
