"""Pieces of logical tensors in safetensors files, and the index that says where each lies."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ...model.parameters import Piece, Placed
from ...model.stored import Part, StoredTensors
from ..disk import share_like_its_folder

type Index = dict[str, dict[str, Any]]  # by file, then logical name: the whole shape, and the piece's offset and size


class Snapshot:
    """A copy on the host, which training does not change. Its memory is kept, since finding it anew takes longest."""

    def __init__(self) -> None:
        self.copies: dict[Piece, torch.Tensor] = {}

    def take(self, placed: Placed) -> None:
        on_gpu = False
        for piece, values in placed:
            if piece not in self.copies:
                self.copies[piece] = torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)
            self.copies[piece].copy_(values, non_blocking=True)
            on_gpu = values.is_cuda
        if on_gpu:
            torch.cuda.synchronize()

    def write(self, stem: Path) -> Index:
        """A file holds one piece of a tensor, so a rank that has several writes several files."""
        files: dict[Path, list[Piece]] = defaultdict(list)
        written: Counter[str] = Counter()
        for piece in self.copies:
            suffix = f"-{written[piece.name]}" if written[piece.name] else ""
            files[stem.with_name(f"{stem.name}{suffix}.safetensors")].append(piece)
            written[piece.name] += 1
        for file, pieces in files.items():
            save_file({piece.name: self.copies[piece] for piece in pieces}, file)
            share_like_its_folder(file)
        return {
            file.name: {piece.name: [piece.shape, piece.offset, piece.size] for piece in pieces}
            for file, pieces in files.items()
        }


def stored_tensors(folder: Path, index: Index) -> StoredTensors:
    parts: dict[str, list[Part]] = {}
    for file, boxes in index.items():
        for name, (shape, offset, size) in boxes.items():
            piece = Piece(name, tuple(shape), tuple(offset), tuple(size), row=0)
            parts.setdefault(name, []).append(Part(piece, folder / Path(file).name, name))
    return StoredTensors(parts)
