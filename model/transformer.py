"""Embedding, blocks, final norm and head, for a decoder, an encoder, or the two together."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import rope
from .attention import Mask
from .batch import NO_TARGET, Batch
from .layers import ACTIVATIONS, Block, Projection, make_norm
from .relative import RelativeBias
from .spec import ModelSpec

# What passes from stage to stage: the tokens' vectors; with an encoder, the source's; then any relative biases.
type Flow = tuple[Tensor, ...]


class Lookup(nn.Module):
    """An embedding table that, unlike nn.Embedding, spends no time on initial values."""

    def __init__(self, entries: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(entries, dim))

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class Sinusoids(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, positions: Tensor) -> Tensor:
        features = torch.arange(self.dim, device=positions.device)
        angles = positions[:, None] / 10_000 ** (features // 2 * 2 / self.dim)
        return torch.where(features % 2 == 0, angles.sin(), angles.cos())


class FrontEnd(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(self.weight.dtype))


class HeadTransform(nn.Module):
    """BERT's layer between its last block and its head."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.dense = nn.Linear(spec.dim, spec.dim)
        self.activation = ACTIVATIONS[spec.activation]
        self.norm = make_norm(spec)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(hidden)))


class Head(nn.Module):
    project: Projection = staticmethod(F.linear)

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(spec.vocab_size, spec.dim))
        self.bias = nn.Parameter(torch.empty(spec.vocab_size)) if spec.head_transform else None
        self.label_smoothing = spec.label_smoothing

    @property
    def smoothing(self) -> float:
        """Validation measures the plain loss."""
        return self.label_smoothing * self.training

    def logits(self, hidden: Tensor) -> Tensor:
        return self.project(hidden, self.weight, self.bias)

    def forward(self, hidden: Tensor, targets: Tensor, scored: Tensor | None = None) -> Tensor:
        logits = self.logits(hidden).float()
        return F.cross_entropy(logits, targets, ignore_index=NO_TARGET, reduction="sum", label_smoothing=self.smoothing)


class Transformer(nn.Module):
    """The whole model, or the pipeline stage that holds the blocks numbered `layers`. An encoder's come first.

    Weights start without values: see `initialise`.
    """

    def __init__(self, spec: ModelSpec, layers: range | None = None, first: bool = True, last: bool = True) -> None:
        super().__init__()
        self.spec = spec
        self.embedding: nn.Module | None = Lookup(spec.vocab_size, spec.dim) if first else None
        self.front_end = FrontEnd(spec.features, spec.dim) if first and spec.features else None
        self.positions: nn.Module | None = None
        if first and spec.positions in ("learned", "sinusoidal"):
            self.positions = (
                Lookup(spec.max_positions or 0, spec.dim) if spec.positions == "learned" else Sinusoids(spec.dim)
            )
        self.token_types = Lookup(spec.token_types, spec.dim) if first and spec.token_types else None
        self.embedding_norm = make_norm(spec) if first and spec.embedding_norm else None
        relative = first and spec.positions == "relative"
        self.relative = RelativeBias(spec, spec.causal) if relative else None
        self.encoder_relative = RelativeBias(spec, causal=False) if relative and spec.encoder_layers else None
        self.dropout = nn.Dropout(spec.dropout)

        # Keyed by number, so that a block has one name on every layout.
        numbers, encoder = range(spec.blocks) if layers is None else layers, range(spec.encoder_layers)
        self.blocks = nn.ModuleDict({str(n): Block(spec, cross=bool(encoder) and n not in encoder) for n in numbers})
        self.encoder_blocks = sum(number in encoder for number in numbers)
        ends_encoder = bool(encoder) and encoder[-1] in numbers
        self.encoder_norm = make_norm(spec) if ends_encoder and not spec.post_norm else None
        self.norm = make_norm(spec) if last and not spec.post_norm else None
        self.transform = HeadTransform(spec) if last and spec.head_transform else None
        self.head = Head(spec) if last else None
        self.tie_head()
        self.own_tokens: Callable[[Tensor], Tensor] = all_tokens  # context parallelism takes a share of them

    def tie_head(self) -> None:
        if self.spec.tie_embeddings and self.embedding and self.head:
            self.head.weight = self.embedding.get_parameter("weight")

    def features(self, batch: Batch, flow: Flow = ()) -> Flow:
        """The first is [tokens, dim]. A stage with no embedding continues from the `flow` of the one before."""
        hidden, *context = self._begin(batch) if self.embedding else flow
        biases, memory = context[-1] if self.spec.positions == "relative" else [None, None], ()
        if batch.source:
            context[0] = self.encode(batch.source, context[0], biases[1])
            memory = context[0], Mask.across(batch, batch.source)
        mask = Mask.of(batch, self.spec.sliding_window, self.spec.causal, biases[0])
        rotations = self._rotations(batch)
        for block in list(self.blocks.values())[self.encoder_blocks :]:
            hidden = block(hidden, mask, rotations, *memory)
        for layer in filter(None, (self.norm, self.transform)):
            hidden = layer(hidden)
        return (hidden / math.sqrt(self.spec.dim) if self.head and self.spec.scale_head else hidden), *context

    def encode(self, source: Batch, hidden: Tensor, bias: Tensor | None) -> Tensor:
        mask, rotations = Mask.of(source, causal=False, bias=bias), self._rotations(source)
        for block in list(self.blocks.values())[: self.encoder_blocks]:
            hidden = block(hidden, mask, rotations)
        return self.encoder_norm(hidden) if self.encoder_norm else hidden

    def logits(self, batch: Batch) -> Tensor:
        """[rows, seq_len, vocabulary]."""
        assert self.head
        return self.head.logits(self.features(batch)[0]).unflatten(0, batch.tokens.shape)

    def forward(self, batch: Batch, *flow: Tensor) -> Any:
        """The loss, summed over the targets. A stage with no head gives the Flow for the next."""
        flow = self.features(batch, flow)
        return self.head(flow[0], self.own_tokens(batch.targets), batch.scored) if self.head else flow

    def _begin(self, batch: Batch) -> Flow:
        """The target and the biases are ready this early so that their tables need be on no other stage."""
        flow = [self._embed(each) for each in (batch, batch.source) if each]
        biases = [table() for table in (self.relative, self.encoder_relative) if table]
        return (*flow, torch.stack(biases)) if biases else tuple(flow)

    def _embed(self, batch: Batch) -> Tensor:
        assert self.embedding
        tokens = self.own_tokens(batch.tokens)
        if self.front_end and tokens.is_floating_point():
            hidden = self.front_end(tokens)
        else:
            hidden = self.embedding(tokens)
            hidden = hidden * math.sqrt(self.spec.dim) if self.spec.scale_embeddings else hidden
        if self.positions:
            hidden = hidden + self.positions(self.own_tokens(batch.positions)).to(hidden.dtype)
        if self.token_types:
            hidden = hidden + self.token_types(tokens.new_zeros(1))  # every text is a first sentence
        return self.dropout(self.embedding_norm(hidden) if self.embedding_norm else hidden)

    def _rotations(self, batch: Batch) -> Tensor | None:
        return rope.rotations(self.spec, self.own_tokens(batch.positions)) if self.spec.positions == "rope" else None


def all_tokens(rows: Tensor) -> Tensor:
    return rows.flatten(0, 1)
