"""torch.compile, one block at a time: the blocks share a single compilation, and FSDP's hooks stay outside it."""

from typing import Any

import torch

from ..model.transformer import Transformer
from .mesh import Mesh
from .vocabulary import FusedHead

# Lets Inductor run the matmuls of weight gradients while a collective of activations is under way.
OVERLAP = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["reorder_compute_for_overlap"],
}


def compile_stage(stage: Transformer, mesh: Mesh) -> None:
    options: dict[str, Any] = OVERLAP if mesh.tp.size() * mesh.cp.size() > 1 else {}
    for module in filter(None, (*stage.blocks.values(), stage.encoder_norm, stage.norm, stage.transform)):
        module.forward = torch.compile(module.forward, fullgraph=True, dynamic=False, options=options)
    if isinstance(stage.head, FusedHead) and mesh.device.type == "cpu":  # on a GPU it is a Triton kernel already
        stage.head.exponentiate = torch.compile(stage.head.exponentiate, fullgraph=True, dynamic=False)
