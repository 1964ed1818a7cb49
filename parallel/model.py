"""A rank's part of a model, as the training step sees it under either engine."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.parameters import Piece, place
from ..model.spec import ModelSpec
from .mesh import Mesh
from .pipeline import Pipeline
from .shards import Shard


@dataclass
class ParallelModel:
    spec: ModelSpec
    mesh: Mesh
    dtype: torch.dtype
    pipeline: Pipeline
    shards: list[Shard]

    def weights(self, owned: bool = False) -> Iterator[tuple[Piece, Tensor]]:
        """With `owned`, each piece is on one rank only."""
        for shard in self.shards:
            if shard.owned or not owned:
                yield from place(shard.pieces, shard.weight)

    def end_step(self) -> None:
        """Forget the gradients. The next pass computes with the shards' weights as they are then."""
        for shard in self.shards:
            shard.parameter.grad = None
