"""Tensor parallelism with sequence parallelism.

Between attention and FFN, a rank holds a share of the tokens. Inside them it holds all tokens, and a share of the heads
or features. Weights are plain local tensors: the parameter map, not DTensor, records which part of the whole they are.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..model.layers import Linear, Projection
from ..model.parameters import ParameterMap
from ..model.transformer import Transformer
from .collectives import gather_tokens, scatter_tokens
from .vocabulary import FusedHead, ShardedEmbedding

OUTPUTS, INPUTS = 0, 1  # the dim of a weight that is split: column- and row-parallel, in Megatron's terms
PLAN = {"attention.qkv": OUTPUTS, "attention.out": INPUTS, "ffn.up": OUTPUTS, "ffn.down": INPUTS}
VOCABULARY_MULTIPLE = 64  # matmul kernels are much slower on odd sizes such as GPT-2's 50,257


def shard_tensors(stage: Transformer, pieces: ParameterMap, group: ProcessGroup, device: torch.device) -> set[str]:
    """Shard `stage` and its `pieces` in place. Returns the parameters that stay whole on every rank.

    Each rank applies those to its own tokens only, so their gradients must be summed over `group`.
    """
    whole = set(pieces)

    def shard(name: str, dim: int, multiple: int = 1) -> nn.Parameter:
        whole.remove(name)
        return _keep_share(pieces, name, dim, multiple, group)

    if stage.embedding:
        stage.embedding = ShardedEmbedding(shard("embedding.weight", 0, VOCABULARY_MULTIPLE), group)
    if stage.head:
        tied = "head.weight" not in pieces
        weight = stage.get_parameter("embedding.weight") if tied else shard("head.weight", 0, VOCABULARY_MULTIPLE)
        stage.head = FusedHead(stage.spec, weight, group, device)
    if group.size() == 1:
        return set()

    if stage.positions:
        stage.positions.register_forward_pre_hook(lambda _, args: args[0].chunk(group.size())[group.rank()])
    for path, linear in stage.named_modules():
        if isinstance(linear, Linear):
            dim = PLAN[path.split(".", 2)[2]]
            linear.weight = shard(f"{path}.weight", dim)
            if dim == OUTPUTS and linear.bias is not None:
                linear.bias = shard(f"{path}.bias", 0)
            linear.project = partial(_column_parallel if dim == OUTPUTS else _row_parallel, linear.project, group)
    return whole


def _column_parallel(
    project: Projection, group: ProcessGroup, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    return project(gather_tokens(x, group), weight, bias)


def _row_parallel(project: Projection, group: ProcessGroup, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = scatter_tokens(project(x, weight, None), group)
    return out if bias is None else out + bias


def _keep_share(pieces: ParameterMap, name: str, dim: int, multiple: int, group: ProcessGroup) -> nn.Parameter:
    """Narrow each piece of `name` to this rank's share, and return a parameter for them, padded alike on all ranks."""
    kept, shape = [], [0]
    for piece in pieces[name]:
        share = multiple * math.ceil(piece.size[dim] / (multiple * group.size()))
        kept.append(piece.narrow(dim, group.rank() * share, (group.rank() + 1) * share, row=shape[0]))
        size = [share if axis == dim else length for axis, length in enumerate(piece.size)]
        shape = [shape[0] + size[0], *size[1:]]
    pieces[name] = [piece for piece in kept if piece]
    return nn.Parameter(torch.empty(shape, device="meta"))
