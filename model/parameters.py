"""The one map between logical parameters and the tensors that store them.

A logical parameter is what a paper would name: a whole Q matrix, with no padding. A stored tensor may fuse several,
hold only a part of each, and be padded with zeros. Initialisation, checkpoints and Muon see only pieces, so none of
them knows about layouts.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .layers import Linear
from .spec import ModelSpec
from .transformer import Transformer


@dataclass(frozen=True)
class Piece:
    """A box of the logical parameter `name`. In its stored tensor it begins at `row`, column 0."""

    name: str
    shape: tuple[int, ...]  # of the whole logical parameter
    offset: tuple[int, ...]
    size: tuple[int, ...]
    row: int

    def narrow(self, dim: int, start: int, stop: int, row: int) -> "Piece | None":
        """The part from `start` to `stop` along `dim`, to be stored at `row`; None if nothing lies there."""
        start, stop = max(start, 0), min(stop, self.size[dim])
        if start >= stop:
            return None
        offset, size = list(self.offset), list(self.size)
        offset[dim] += start
        size[dim] = stop - start
        return replace(self, offset=tuple(offset), size=tuple(size), row=row)

    def overlap(self, other: "Piece") -> "tuple[slice, ...]":
        """Where `other` lies in this piece's values. A slice is empty if they do not meet."""
        corners = zip(self.offset, self.size, other.offset, other.size, strict=True)
        return tuple(slice(max(at - own, 0), max(min(at + n - own, size), 0)) for own, size, at, n in corners)

    def in_stored(self, stored: Tensor) -> Tensor:
        return stored[self.row : self.row + self.size[0], *(slice(length) for length in self.size[1:])]

    def in_logical(self, logical: Tensor) -> Tensor:
        return logical[*(slice(start, start + length) for start, length in zip(self.offset, self.size, strict=True))]


type ParameterMap = dict[str, list[Piece]]  # by the stored parameter's name in its module
Placed = Iterable[tuple[Piece, Tensor]]  # each piece with a view of its values


def map_parameters(model: Transformer) -> ParameterMap:
    """The pieces of a model, or a stage, that is not sharded yet."""
    pieces: ParameterMap = {}
    for name, parameter in model.named_parameters():
        path, _, kind = name.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(module, Linear):
            parent = path.rpartition(".")[0]
            parts = {f"{parent}.{part}.{kind}": rows for part, rows in module.widths.items()}
        elif name == "head.weight" and model.spec.tie_embeddings:
            parts = {"embedding.weight": len(parameter)}
        else:
            parts = {name: len(parameter)}
        pieces[name], row = [], 0
        for logical_name, rows in parts.items():
            shape = (rows, *parameter.shape[1:])
            pieces[name].append(Piece(logical_name, shape, (0,) * len(shape), shape, row))
            row += rows
    return pieces


def logical_parameters(spec: ModelSpec) -> list[Piece]:
    """Each one whole, and as if stored alone."""
    with torch.device("meta"):
        return [replace(piece, row=0) for pieces in map_parameters(Transformer(spec)).values() for piece in pieces]


def flat_boxes(
    pieces: list[Piece], shape: tuple[int, ...], first: int, count: int
) -> Iterator[tuple[slice, tuple[int, ...], list[Piece]]]:
    """Cuts `count` entries of a flattened stored tensor into at most three boxes: part of a row, rows, part of a row.

    For each, its place among those entries, its shape, and its pieces as if it were stored alone.
    """
    width, start, stop = math.prod(shape[1:]), first, min(first + count, math.prod(shape))
    while start < stop:
        top, left = divmod(start, width)
        rows = max((stop - start) // width, 1) if left == 0 else 1
        columns = min(width - left, stop - start)
        inside = rows_of(pieces, top, rows)
        if len(shape) == 2:
            inside = list(filter(None, (piece.narrow(1, left, left + columns, piece.row) for piece in inside)))
        yield slice(start - first, start - first + rows * columns), (rows, columns)[: len(shape)], inside
        start += rows * columns


def rows_of(pieces: list[Piece], top: int, count: int) -> list[Piece]:
    """The pieces of `count` rows of a stored tensor, as if those were stored alone."""
    kept = (piece.narrow(0, top - piece.row, top + count - piece.row, max(piece.row - top, 0)) for piece in pieces)
    return [piece for piece in kept if piece]


def place(pieces: Iterable[Piece], stored: Tensor) -> Iterator[tuple[Piece, Tensor]]:
    return ((piece, piece.in_stored(stored)) for piece in pieces)


def placed_weights(model: Transformer) -> Placed:
    """The weights of a model that is not sharded."""
    for name, pieces in map_parameters(model).items():
        yield from place(pieces, model.get_parameter(name).detach())
