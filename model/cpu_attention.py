"""Causal attention within documents on the CPU, a tile of queries at a time.

SDPA's CPU kernel skips nothing that a document mask rules out, the causal half only in steps of 512 keys, and is slow
in bf16. Here each tile is a few batched matmuls and a softmax, on just the keys that its queries may see. That loop
depends on the data, and torch.compile sees it as two custom operators.
"""

from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

TILE = 64  # tiles and their keys start on multiples of this, since each new shape of a bf16 matmul is compiled
MOST_SCORES = 2**20  # at a time, so that they stay in the cache

type Index = tuple[slice, slice, slice]  # rows, KV heads, tokens


class _Tile(NamedTuple):
    queries: Index
    keys: Index
    too_old: Tensor | None  # added to the scores of the first keys, [queries, 1, keys]


def _tiles(q: Tensor, window: int, documents: Tensor | None) -> list[_Tile]:
    return _plan(q.shape, q.dtype, window, (0,) if documents is None else tuple(documents.tolist()))


@lru_cache(maxsize=1)  # the blocks follow one another with the same mask
def _plan(shape: torch.Size, dtype: torch.dtype, window: int, starts: tuple[int, ...]) -> list[_Tile]:
    rows, kv_heads, tokens, group, _ = shape
    places, documents = torch.arange(tokens), torch.tensor(starts)
    firsts = documents[torch.bucketize(places, documents, right=True) - 1]
    oldest = (places - window + 1).clamp(min=firsts)  # the first key that each query sees
    listed, tiles = oldest.tolist(), []
    for start in range(0, tokens, TILE):
        stop, first = min(start + TILE, tokens), listed[start] // TILE * TILE
        too_old = None
        if listed[stop - 1] > first:
            hidden = places[first : listed[stop - 1]] < oldest[start:stop, None, None]
            too_old = torch.where(hidden, -torch.inf, 0).to(dtype)
        heads = max(MOST_SCORES // ((stop - start) * group * (stop - first)), 1)
        for some in product(_slices(rows, max(heads // kv_heads, 1)), _slices(kv_heads, heads)):
            tiles.append(_Tile((*some, slice(start, stop)), (*some, slice(first, stop)), too_old))
    return tiles


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


@lru_cache
def _too_new(queries: int, dtype: torch.dtype) -> Tensor:
    return torch.full((queries, queries), -torch.inf, dtype=dtype).triu(1)[:, None]


def _by_key_head(seq_len: int, documents: Tensor | None, kv_heads: int, *tensors: Tensor) -> list[Tensor]:
    """Views as [rows, KV heads, tokens, group, head_dim]. Documents are taken from a single long row."""
    rows = len(tensors[0]) // seq_len if documents is None else 1
    return [each.unflatten(1, (kv_heads, -1)).unflatten(0, (rows, -1)).transpose(1, 2) for each in tensors]


def _matrices(heads: Tensor) -> Tensor:
    """One for each KV head. Queries that share that head count as more queries of it."""
    heads = heads if heads.dtype == torch.float32 else heads.contiguous()  # only fp32 matmuls read strided rows
    return heads.reshape(heads.shape[0] * heads.shape[1], -1, heads.shape[-1])


def _probabilities(queries: Tensor, keys: Tensor, tile: _Tile) -> Tensor:
    scale, count = queries.shape[2] ** -0.5, tile.queries[2].stop - tile.queries[2].start
    if queries.dtype == torch.float32:
        scores = queries.new_empty(*queries.shape[:2], keys.shape[1]).baddbmm_(queries, keys.mT, beta=0, alpha=scale)
    else:
        # Biases can put all of a query's scores in the hundreds. Less that of its own key, they survive the rounding.
        own = torch.linalg.vecdot(queries.unflatten(1, (count, -1)), keys[:, -count:, None]).view(len(keys), -1, 1)
        scores = torch.baddbmm(own * -scale, queries, keys.mT, alpha=scale)
    by_token = scores.unflatten(1, (count, -1))
    by_token[..., -count:].add_(_too_new(count, scores.dtype))
    if tile.too_old is not None:
        by_token[..., : tile.too_old.shape[2]].add_(tile.too_old)
    return torch.softmax(scores, 2, out=scores)


def _empty_output(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


def _blank_gradients(_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_zeros(k.shape, dtype=torch.float32), v.new_zeros(v.shape, dtype=torch.float32)


@torch.library.custom_op("shardline::cpu_attention", mutates_args=())
def attend_on_cpu(q: Tensor, k: Tensor, v: Tensor, seq_len: int, window: int, documents: Tensor | None) -> Tensor:
    """Arguments and result are [tokens, heads, head_dim]."""
    result = _empty_output(q)
    q, k, v, out = _by_key_head(seq_len, documents, k.shape[1], q, k, v, result)
    for tile in _tiles(q, window, documents):
        probabilities = _probabilities(_matrices(q[tile.queries]), _matrices(k[tile.keys]), tile)
        part = out[tile.queries]
        part.copy_(probabilities.bmm(_matrices(v[tile.keys])).view_as(part))
    return result


@torch.library.custom_op("shardline::cpu_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None, seq_len: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    results, head_dim = _blank_gradients(grad, q, k, v), q.shape[2]
    grad, q, k, v, dq, dk, dv = _by_key_head(seq_len, documents, k.shape[1], grad, q, k, v, *results)
    for tile in _tiles(q, window, documents):
        queries, d_out = _matrices(q[tile.queries]), _matrices(grad[tile.queries])
        keys, values = _matrices(k[tile.keys]), _matrices(v[tile.keys])
        probabilities = _probabilities(queries, keys, tile)
        d_probabilities = torch.empty_like(probabilities).baddbmm_(d_out, values.mT, beta=0, alpha=head_dim**-0.5)
        d_scores = torch.ops.aten._softmax_backward_data(d_probabilities, probabilities, 2, q.dtype)
        tile_dq, tile_dk, tile_dv = dq[tile.queries], dk[tile.keys], dv[tile.keys]
        tile_dq.copy_(d_scores.bmm(keys).view_as(tile_dq))
        tile_dk.add_(d_scores.mT.bmm(queries).view_as(tile_dk))
        tile_dv.add_(probabilities.mT.bmm(d_out).view_as(tile_dv))
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, v, ctx.seq_len, ctx.window, documents = inputs
    ctx.save_for_backward(q, k, v, documents)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    dq, dk, dv = _gradients(grad, *ctx.saved_tensors, ctx.seq_len, ctx.window)
    return dq, dk.to(dq.dtype), dv.to(dq.dtype), None, None, None


attend_on_cpu.register_fake(_empty_output)
attend_on_cpu.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(_blank_gradients)
