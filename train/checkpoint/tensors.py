"""Saves and loads pieces as whole logical tensors, with torch.distributed.checkpoint."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ...model.parameters import Piece, Placed


def save_tensors(placed: Placed, folder: Path) -> None:
    """Where several ranks hold the same piece, one of them writes it."""
    planner = _SavePieces(placed)
    dcp.save({}, storage_writer=dcp.FileSystemWriter(folder), planner=planner)


def load_tensors(placed: Placed, folder: Path) -> None:
    """Each rank reads only what overlaps its pieces. Works without a process group too."""
    planner = _LoadPieces(placed)
    dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=planner, no_dist=not dist.is_initialized())


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(Size(piece.offset), Size(piece.size))


class _SavePieces(dcp.DefaultSavePlanner):
    def __init__(self, placed: Placed) -> None:
        super().__init__(flatten_state_dict=False)
        self.placed = {piece.name: (piece, values) for piece, values in placed}

    def create_local_plan(self) -> SavePlan:
        return SavePlan(
            [
                WriteItem(
                    MetadataIndex(piece.name, piece.offset),
                    WriteItemType.SHARD,
                    tensor_data=TensorWriteData(_chunk(piece), TensorProperties(values.dtype), Size(piece.shape)),
                )
                for piece, values in self.placed.values()
            ]
        )

    def lookup_object(self, index: MetadataIndex) -> Any:
        # A view would be saved with all the storage behind it.
        return self.placed[index.fqn][1].clone(memory_format=torch.contiguous_format)


class _LoadPieces(dcp.DefaultLoadPlanner):
    def __init__(self, placed: Placed) -> None:
        super().__init__(flatten_state_dict=False)
        self.placed = {piece.name: (piece, values) for piece, values in placed}

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata
        stored: dict[str, Any] = self.metadata.state_dict_metadata
        return LoadPlan(
            [
                item
                for name, (piece, _) in self.placed.items()
                for item in create_read_items_for_chunk_list(name, stored[name], [_chunk(piece)])
            ]
        )

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.placed[index.fqn][1]
