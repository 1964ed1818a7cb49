"""Embedding, blocks, final norm and head."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import rope
from .attention import Mask
from .batch import NO_TARGET, Batch
from .layers import Block, Projection, make_norm
from .spec import ModelSpec


class Lookup(nn.Module):
    """An embedding table that, unlike nn.Embedding, spends no time on initial values."""

    def __init__(self, entries: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(entries, dim))

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class Head(nn.Module):
    project: Projection = staticmethod(F.linear)

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(spec.vocab_size, spec.dim))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.project(hidden, self.weight, None)

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(hidden).float(), targets, ignore_index=NO_TARGET, reduction="sum")


class Transformer(nn.Module):
    """The whole model, or the pipeline stage that holds the blocks numbered `layers`.

    Weights start without values: see `initialise`.
    """

    def __init__(self, spec: ModelSpec, layers: range | None = None, first: bool = True, last: bool = True) -> None:
        super().__init__()
        self.spec = spec
        self.embedding: nn.Module | None = Lookup(spec.vocab_size, spec.dim) if first else None
        learned = first and spec.positions == "learned"
        self.positions: nn.Module | None = Lookup(spec.max_positions or 0, spec.dim) if learned else None
        self.dropout = nn.Dropout(spec.dropout)
        # Keyed by number, so that a block has one name on every layout.
        numbers = range(spec.layers) if layers is None else layers
        self.blocks = nn.ModuleDict({str(number): Block(spec) for number in numbers})
        self.norm = make_norm(spec) if last else None
        self.head = Head(spec) if last else None
        self.tie_head()
        self.own_tokens: Callable[[Tensor], Tensor] = torch.flatten  # context parallelism takes a share of them

    def tie_head(self) -> None:
        if self.spec.tie_embeddings and self.embedding and self.head:
            self.head.weight = self.embedding.get_parameter("weight")

    def features(self, batch: Batch, hidden: Tensor | None = None) -> Tensor:
        """[tokens, dim]. A stage with no embedding continues from the `hidden` of the one before."""
        positions = self.own_tokens(batch.positions)
        if self.embedding:
            hidden = self.embedding(self.own_tokens(batch.tokens))
            if self.positions:
                hidden = hidden + self.positions(positions)
            hidden = self.dropout(hidden)
        mask = Mask.of(batch, self.spec.sliding_window)
        rotations = rope.rotations(self.spec, positions) if self.spec.positions == "rope" else None
        for block in self.blocks.values():
            hidden = block(hidden, mask, rotations)
        assert hidden is not None
        return self.norm(hidden) if self.norm else hidden

    def logits(self, batch: Batch) -> Tensor:
        """[rows, seq_len, vocabulary]."""
        assert self.head
        return self.head.logits(self.features(batch)).unflatten(0, batch.tokens.shape)

    def forward(self, batch: Batch, hidden: Tensor | None = None) -> Tensor:
        """The loss, summed over the targets. A stage with no head gives the input of the next."""
        hidden = self.features(batch, hidden)
        return self.head(hidden, self.own_tokens(batch.targets)) if self.head else hidden
