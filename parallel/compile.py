"""torch.compile, one block at a time: the blocks share a single compilation, and FSDP's hooks stay outside it."""

import logging
from typing import Any

import torch
import torch._functorch.config
import torch._inductor

from ..model.transformer import Transformer
from .mesh import Mesh
from .vocabulary import FusedHead

# Lets Inductor run the matmuls of weight gradients while a collective of activations is under way.
OVERLAP = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["reorder_compute_for_overlap"],
}
# Good to 2 ULP, and saves a fifth of the loss's kernel. A block's backward pass would compute each exp twice with it.
INLINE_EXP = "cpp.vec_exp_u20"
# Where there is a CUDA toolkit and no GPU, every rank would warn of that as it compiles for the CPU.
logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in str(record.msg))


def compile_stage(stage: Transformer, mesh: Mesh, device_type: str) -> None:
    """`device_type` is the one that is planned for, which in a dry run is not the mesh's."""
    # A CPU makes the outputs of norms and activations again as fast as it would fetch them: a third of what is saved.
    torch._functorch.config.ban_recompute_materialized_backward = device_type != "cpu"
    options: dict[str, Any] = OVERLAP if mesh.tp.size() * mesh.cp.size() > 1 else {}
    for module in filter(None, (*stage.blocks.values(), stage.encoder_norm, stage.norm, stage.transform)):
        module.forward = torch.compile(module.forward, fullgraph=True, dynamic=False, options=options)
    if isinstance(stage.head, FusedHead) and mesh.device.type == "cpu":  # on a GPU it is a Triton kernel already
        options = {INLINE_EXP: True} if INLINE_EXP in torch._inductor.list_options() else {}  # torch 2.11 lacks it
        stage.head.exponentiate = torch.compile(stage.head.exponentiate, fullgraph=True, dynamic=False, options=options)
