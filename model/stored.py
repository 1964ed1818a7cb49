"""Logical parameters that lie in safetensors files, in any number of parts."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import UserError
from .parameters import Piece, Placed


@dataclass(frozen=True)
class Part:
    """`piece` lies in the tensor `key` of `file`, or in its transpose."""

    piece: Piece
    file: Path
    key: str
    transposed: bool = False

    def read(self, box: tuple[slice, ...]) -> Tensor:
        box = (slice(box[0].start + self.piece.row, box[0].stop + self.piece.row), *box[1:])
        # The file is mapped, so only the pages of `box` are read. Opening it each time lets them go again.
        try:
            with safe_open(self.file, "pt") as file:
                stored = file.get_slice(self.key)
                return stored[box[::-1]].T if self.transposed else stored[box]
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"{self.file} cannot be read ({error}). If a live run has removed it, try again."
            ) from error


@dataclass(frozen=True)
class StoredTensors:
    parts: dict[str, list[Part]]  # by logical name

    def load(self, placed: Placed) -> None:
        """Fill each piece from the parts that overlap it, and read nothing else."""
        for piece, values in placed:
            filled = 0
            for part in self.parts.get(piece.name, ()):
                target = values[piece.overlap(part.piece)]
                if target.numel() and part.piece.shape == piece.shape:
                    target.copy_(part.read(part.piece.overlap(piece)))
                    filled += target.numel()
            if filled != values.numel():
                raise UserError(f"The saved tensors have no {piece.name} of shape {list(piece.shape)}.")

    def fingerprint(self) -> str:
        """Of the first row of each part: quick, and any training changes it."""
        rows = (
            part.read((slice(0, 1), *map(slice, part.piece.size[1:])))
            for name in sorted(self.parts)
            for part in self.parts[name]
        )
        return hashlib.sha256(b"".join(row.float().numpy().tobytes() for row in rows)).hexdigest()

    def dtype(self, name: str) -> torch.dtype:
        part = self.parts[name][0]
        return part.read((slice(0, 1),) * len(part.piece.shape)).dtype
