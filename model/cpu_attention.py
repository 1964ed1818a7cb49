"""Causal attention within documents on the CPU, a tile of queries at a time.

SDPA's CPU kernel skips nothing that a document mask rules out, the causal half only in steps of 512 keys, and is slow
in bf16. Here each tile is a few batched matmuls and a softmax, on just the keys that its queries may see. That loop
depends on the data, and torch.compile sees it as two custom operators. Its cache knows them by name alone, so one whose
results change in type or layout needs a new name.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import batched, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

TILE = 64  # tiles and their keys start on multiples of this, since each new shape of a bf16 matmul is compiled
MOST_SCORES = 2**20  # at a time, so that they stay in the cache


class _Tile(NamedTuple):
    queries: tuple[slice, slice, slice]  # rows, KV heads, tokens
    keys: tuple[slice, slice]  # the KV heads of all rows, tokens
    too_old: Tensor | None  # added to the scores of the first keys, [rows, 1, queries, 1, keys]


def _tiles(q: Tensor, window: int, documents: Tensor | None) -> list[_Tile]:
    return _plan(q.shape, q.dtype, window, (0,) if documents is None else tuple(documents.tolist()))


@lru_cache(maxsize=1)  # the blocks follow one another with the same mask
def _plan(shape: torch.Size, dtype: torch.dtype, window: int, starts: tuple[int, ...]) -> list[_Tile]:
    rows, kv_heads, seq_len, group, _ = shape
    places, documents = torch.arange(rows * seq_len).view(rows, -1), torch.tensor(starts)
    firsts = documents[torch.bucketize(places, documents, right=True) - 1]
    oldest = ((places - window + 1).clamp(min=firsts) - places[:, :1]).clamp(min=0)  # the first key that a query sees
    tiles = []
    for queries in _slices(range(seq_len), TILE):
        first_keys = (oldest[:, queries.start] // TILE * TILE).tolist()
        for first, alike in groupby(range(rows), key=first_keys.__getitem__):  # these rows can share a matmul
            keys = slice(first, queries.stop)
            most_heads = max(MOST_SCORES // (group * (queries.stop - queries.start) * (keys.stop - first)), 1)
            for some in _slices(alike, max(most_heads // kv_heads, 1)):
                too_old = _too_old(oldest[some, queries] - first, dtype)
                for heads in _slices(range(kv_heads), most_heads):
                    matrices = slice(some.start * kv_heads + heads.start, (some.stop - 1) * kv_heads + heads.stop)
                    tiles.append(_Tile((some, heads, queries), (matrices, keys), too_old))
    return tiles


def _slices(places: Iterable[int], most: int) -> list[slice]:
    return [slice(some[0], some[-1] + 1) for some in batched(places, most)]


def _too_old(oldest: Tensor, dtype: torch.dtype) -> Tensor | None:
    keys = torch.arange(int(oldest.max()))
    return torch.where(keys < oldest[:, None, :, None, None], -torch.inf, 0).to(dtype) if len(keys) else None


@lru_cache
def _too_new(queries: int, dtype: torch.dtype) -> Tensor:
    return torch.full((queries, queries), -torch.inf, dtype=dtype).triu(1)[:, None]


def _by_key_head(heads: Tensor, seq_len: int, kv_heads: int) -> Tensor:
    """A view as [rows, KV heads, tokens, group, head_dim]."""
    return heads.unflatten(1, (kv_heads, -1)).unflatten(0, (-1, seq_len)).transpose(1, 2)


def _matrices(heads: Tensor) -> Tensor:
    """One for each KV head. Queries that share that head count as more queries of it."""
    return heads.contiguous().view(heads.shape[0] * heads.shape[1], -1, heads.shape[-1])


def _keys_of(tile: _Tile, matrices: Tensor) -> Tensor:
    part = matrices[tile.keys]
    return part if part.dtype == torch.float32 else part.contiguous()  # only fp32 matmuls take a strided batch


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.baddbmm_(left, right)
    else:
        total.add_(left.bmm(right))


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
        by_token.unflatten(0, (len(tile.too_old), -1))[..., : tile.too_old.shape[-1]].add_(tile.too_old)
    return torch.softmax(scores, 2, out=scores)


def _empty_output(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


def _empty_gradients(_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape, dtype=torch.float32), v.new_empty(v.shape, dtype=torch.float32)


@torch.library.custom_op("shardline::cpu_attention", mutates_args=())
def attend_on_cpu(q: Tensor, k: Tensor, v: Tensor, seq_len: int, window: int, documents: Tensor | None) -> Tensor:
    """Arguments and result are [tokens, heads, head_dim]."""
    result = _empty_output(q)
    q, k, v, out = (_by_key_head(each, seq_len, k.shape[1]) for each in (q, k, v, result))
    k, v = _matrices(k), _matrices(v)
    for tile in _tiles(q, window, documents):
        probabilities = _probabilities(_matrices(q[tile.queries]), _keys_of(tile, k), tile)
        part = out[tile.queries]
        part.copy_(probabilities.bmm(_keys_of(tile, v)).view_as(part))
    return result


@torch.library.custom_op("shardline::cpu_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, documents: Tensor | None, seq_len: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    results, scale = _empty_gradients(grad, q, k, v), q.shape[2] ** -0.5
    grad, q, k, v, dq, dk, dv = (_by_key_head(each, seq_len, k.shape[1]) for each in (grad, q, k, v, *results))
    k, v = _matrices(k), _matrices(v)
    d_keys, d_values = torch.zeros(2, *k.shape, dtype=torch.float32)
    for tile in _tiles(q, window, documents):
        queries, d_out, keys = _matrices(q[tile.queries]), _matrices(grad[tile.queries]), _keys_of(tile, k)
        probabilities = _probabilities(queries, keys, tile)
        d_scores = torch.empty_like(probabilities).baddbmm_(d_out, _keys_of(tile, v).mT, beta=0, alpha=scale)
        torch.ops.aten._softmax_backward_data.out(d_scores, probabilities, 2, q.dtype, grad_input=d_scores)
        part = dq[tile.queries]
        part.copy_(d_scores.bmm(keys).view_as(part))
        _add_product(d_keys[tile.keys], d_scores.mT, queries)
        _add_product(d_values[tile.keys], probabilities.mT, d_out)
    dk.copy_(d_keys.view_as(dk))
    dv.copy_(d_values.view_as(dv))
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, v, ctx.seq_len, ctx.window, documents = inputs
    ctx.save_for_backward(q, k, v, documents)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    dq, dk, dv = _gradients(grad, *ctx.saved_tensors, ctx.seq_len, ctx.window)
    return dq, dk.to(dq.dtype), dv.to(dq.dtype), None, None, None


attend_on_cpu.register_fake(_empty_output)
attend_on_cpu.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(_empty_gradients)
