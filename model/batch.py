"""What every pipeline stage is told about the rows that it works on."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NO_TARGET = -100


class Batch(NamedTuple):
    tokens: Tensor  # [rows, seq_len]; for an encoder of features, [rows, seq_len, features]
    targets: Tensor  # [rows, seq_len]: the token to predict, or NO_TARGET
    positions: Tensor  # [rows, seq_len]: restart at each row and each document
    documents: Tensor | None  # int32 offsets of each document in the flattened rows, then their end. None: one per row
    source: "Batch | None" = None  # what an encoder reads. Its n-th document belongs to our n-th
    scored: Tensor | None = None  # places in the flattened rows, among them every target. None: all

    @classmethod
    def of(cls, tokens: Tensor, targets: Tensor | None = None, starts: Tensor | None = None) -> "Batch":
        """`starts` is true where a document begins. Without it, each row is one document."""
        rows, seq_len = tokens.shape[:2]
        if targets is None:
            targets = torch.full((rows, seq_len), NO_TARGET, device=tokens.device)
        columns = torch.arange(seq_len, device=tokens.device).repeat(rows, 1)
        if starts is None:
            return cls(tokens, targets, columns, None)
        positions = columns - (columns * starts).cummax(dim=1).values
        offsets = (positions.flatten() == 0).nonzero().flatten()
        return cls(tokens, targets, positions, torch.cat([offsets, offsets.new_tensor([rows * seq_len])]).int())

    @classmethod
    def padded(cls, tokens: Tensor, lengths: Tensor, targets: Tensor | None = None) -> "Batch":
        """`lengths` has a number for each row, or a list of its documents'. The rest of a row is one more document.

        Documents may be empty, so a source and its target have equally many however they are padded.
        """
        rows, seq_len = tokens.shape[:2]
        ends = lengths.view(rows, -1).cumsum(1)
        starts = ends.new_zeros(rows, seq_len + 1, dtype=torch.bool).scatter_(1, ends, True)[:, :-1]
        offsets = F.pad(ends, (0, 1), value=seq_len) + seq_len * torch.arange(rows, device=ends.device)[:, None]
        return cls.of(tokens, targets, starts)._replace(documents=F.pad(offsets.flatten(), (1, 0)).int())

    def to(self, device: torch.device) -> "Batch":
        def move(part: "Tensor | Batch | None") -> "Tensor | Batch | None":
            if isinstance(part, Tensor):
                # Only a copy from pinned memory leaves the host free to run ahead of the GPU.
                return (part.pin_memory() if device.type == "cuda" else part).to(device, non_blocking=True)
            return part and part.to(device)

        return Batch._make(map(move, self))
