"""What every pipeline stage is told about the rows that it works on."""

from typing import NamedTuple

import torch
from torch import Tensor

NO_TARGET = -100


class Batch(NamedTuple):
    tokens: Tensor  # [rows, seq_len]
    targets: Tensor  # [rows, seq_len]: the next token, or NO_TARGET
    positions: Tensor  # [rows, seq_len]: restart at each row and each document
    documents: Tensor | None  # int32 offsets of each document in the flattened rows, then their end. None: one per row

    @classmethod
    def of(cls, tokens: Tensor, targets: Tensor | None = None, starts: Tensor | None = None) -> "Batch":
        """`starts` is true where a document begins. Without it, each row is one document."""
        if targets is None:
            targets = torch.full_like(tokens, NO_TARGET)
        columns = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        if starts is None:
            return cls(tokens, targets, columns, None)
        positions = columns - (columns * starts).cummax(dim=1).values
        offsets = (positions.flatten() == 0).nonzero().flatten()
        return cls(tokens, targets, positions, torch.cat([offsets, offsets.new_tensor([tokens.numel()])]).int())

    def to(self, device: torch.device) -> "Batch":
        def move(tensor: Tensor) -> Tensor:
            # Only a copy from pinned memory leaves the host free to run ahead of the GPU.
            return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

        documents = None if self.documents is None else move(self.documents)
        return Batch(move(self.tokens), move(self.targets), move(self.positions), documents)
