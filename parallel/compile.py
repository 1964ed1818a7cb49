"""torch.compile, one block at a time: the blocks share a single compilation, and FSDP's hooks stay outside it."""

import torch

from ..model.transformer import Transformer
from .vocabulary import FusedHead


def compile_stage(stage: Transformer) -> None:
    for module in filter(None, (*stage.blocks.values(), stage.norm)):
        module.forward = torch.compile(module.forward, fullgraph=True)
    if isinstance(stage.head, FusedHead):
        stage.head.exponentiate_on_cpu = torch.compile(stage.head.exponentiate_on_cpu, fullgraph=True, dynamic=False)
