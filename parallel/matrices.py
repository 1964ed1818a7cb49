"""Applies a function to whole logical matrices whose pieces lie on many ranks.

The ranks of a stage share the matrices out. In each round, one all-to-all brings a few matrices to each rank,
and a second takes the results back. Only a round's matrices are ever whole at once.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..model.parameters import Piece
from .memory import MUON_ROUND_ENTRIES
from .mesh import Mesh
from .shards import Shard


class MatrixExchange:
    def __init__(self, shards: list[Shard], mesh: Mesh) -> None:
        self.group = mesh.stage
        self.device = mesh.device
        self.own = {piece.name: (shard, piece) for shard in shards for piece in shard.pieces}
        ranks: list[Any] = [None] * self.group.size()
        own_pieces = {name: piece for name, (_, piece) in self.own.items()}
        dist.all_gather_object(ranks, (mesh.dp_replicate.rank(), own_pieces), group=self.group)
        self.held: list[dict[str, Piece]] = [pieces for _, pieces in ranks]
        # Every replica holds every piece, so a rank asks only its own.
        self.in_replica = [replica == mesh.dp_replicate.rank() for replica, _ in ranks]
        self.shapes = {name: piece.shape for pieces in self.held for name, piece in pieces.items()}
        self.rounds = list(self._plan())

    def _plan(self) -> Iterator[list[list[str]]]:
        """For each round and rank, the matrices that it works on. They are dealt out in order of size."""
        names = sorted(self.shapes, key=lambda name: (math.prod(self.shapes[name]), self.shapes[name], name))
        ranks, first, entries = self.group.size(), 0, 0
        for dealt in range(ranks, len(names) + ranks, ranks):
            entries += math.prod(self.shapes[names[dealt - ranks]])
            if entries >= MUON_ROUND_ENTRIES[self.device.type] or dealt >= len(names):
                yield [names[first + rank : dealt : ranks] for rank in range(ranks)]
                first, entries = dealt, 0

    def transform_gradients(
        self, function: Callable[[Tensor], Tensor], dtype: torch.dtype
    ) -> Iterator[tuple[Shard, Piece, Tensor]]:
        """For each piece on this rank, its part of `function` of the gradient. `function` takes a batch of matrices."""
        for names in self.rounds:
            mine = names[self.group.rank()]
            own = [[self.own[name] for name in wanted if name in self.own] for wanted in names]
            counts = Counter(self.shapes[name] for name in mine)
            batches = [torch.empty(count, *shape, dtype=dtype, device=self.device) for shape, count in counts.items()]

            parts = self._from_replica(self._parts(batches, mine))
            gradients = self._from_replica([[piece.in_stored(shard.gradient) for shard, piece in to] for to in own])
            arrived = self._swap(gradients, [[part.shape for part in of_rank] for of_rank in parts], dtype)
            for part, values in zip(_joined(parts), arrived, strict=True):
                part.copy_(values)

            results = self._parts([function(batch) for batch in batches], mine)
            arrived = self._swap(results, [[piece.size for _, piece in at_rank] for at_rank in own], dtype)
            for (shard, piece), values in zip(_joined(own), arrived, strict=True):
                yield shard, piece, values

    def _parts(self, batches: list[Tensor], names: list[str]) -> list[list[Tensor]]:
        """By rank, views of the parts of `batches` that it holds."""
        named = dict(zip(names, (matrix for batch in batches for matrix in batch), strict=True))
        return [[held[name].in_logical(named[name]) for name in names if name in held] for held in self.held]

    def _from_replica(self, by_rank: list[list[Tensor]]) -> list[list[Tensor]]:
        return [tensors if near else [] for tensors, near in zip(by_rank, self.in_replica, strict=True)]

    def _swap(self, sent: list[list[Tensor]], shapes: list[list[Any]], dtype: torch.dtype) -> list[Tensor]:
        """Send `sent[rank]` to each rank, and receive tensors of `shapes[rank]` from it."""
        if self.group.size() == 1:
            return sent[0]
        outgoing, views, sent_sizes = self._buffer([[tensor.shape for tensor in tensors] for tensors in sent], dtype)
        for view, tensor in zip(views, _joined(sent), strict=True):
            view.copy_(tensor)
        incoming, views, sizes = self._buffer(shapes, dtype)
        dist.all_to_all_single(incoming, outgoing, sizes, sent_sizes, group=self.group)
        return views

    def _buffer(self, shapes: list[list[Any]], dtype: torch.dtype) -> tuple[Tensor, list[Tensor], list[int]]:
        """A flat tensor, its views in `shapes`, and each rank's share of its length."""
        sizes = [sum(map(math.prod, of_rank)) for of_rank in shapes]
        flat = torch.empty(sum(sizes), dtype=dtype, device=self.device)
        chunks = flat.split([math.prod(shape) for shape in _joined(shapes)]) if any(shapes) else ()
        return flat, [chunk.view(shape) for chunk, shape in zip(chunks, _joined(shapes), strict=True)], sizes


def _joined(by_rank: list[list[Any]]) -> list[Any]:
    return [item for items in by_rank for item in items]
