"""Tensor parallelism with sequence parallelism.

Between attention and FFN, a rank holds a share of the tokens. Inside them it holds all tokens, and a share of the heads
or features. Weights are plain local tensors: the parameter map, not DTensor, records which part of the whole they are.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..model.layers import Attention, Linear, Projection
from ..model.parameters import ParameterMap
from ..model.spec import ModelSpec
from ..model.transformer import Transformer
from .collectives import gather_features, gather_tokens, scatter_tokens
from .layout import VOCABULARY_MULTIPLE, split_heads
from .mesh import Mesh
from .vocabulary import FusedHead, ShardedEmbedding

OUTPUTS, INPUTS = 0, 1  # the dim of a weight that is split: column- and row-parallel, in Megatron's terms
PLAN = {"qkv": OUTPUTS, "kv": OUTPUTS, "out": INPUTS, "up": OUTPUTS, "down": INPUTS}
KV_MULTIPLE = 8  # fp8 needs a multiple of 16 rows, which K and V make together


def shard_tensors(stage: Transformer, pieces: ParameterMap, mesh: Mesh, spread_vocabulary: bool) -> set[str]:
    """Shard `stage` and its `pieces` in place. Returns the parameters that stay whole on every tensor-parallel rank.

    Each rank applies those to its own tokens or heads only, so their gradients must be summed over the ranks.
    """
    group = mesh.tp
    tables, copies = (mesh.stage, mesh.dp_shard) if spread_vocabulary else (group, None)
    whole, shares = set(pieces), _shares(stage.spec, group, tables)

    def shard(name: str, dim: int) -> nn.Parameter:
        whole.remove(name)
        return _keep_shares(pieces, name, dim, shares)

    if stage.embedding:
        stage.embedding = ShardedEmbedding(shard("embedding.weight", 0), tables, copies)
    if stage.head:
        tied = "head.weight" not in pieces
        weight = stage.get_parameter("embedding.weight") if tied else shard("head.weight", 0)
        bias = shard("head.bias", 0) if "head.bias" in pieces else None
        stage.head = FusedHead(stage.spec, weight, bias, tables, mesh.device, copies)
    if group.size() == 1:
        return set()

    for module in filter(None, (stage.positions, stage.front_end)):
        module.register_forward_pre_hook(lambda _, args: args[0].chunk(group.size())[group.rank()])
    heads = split_heads(stage.spec, group.size())[group.rank()][0]
    for table in filter(None, (stage.relative, stage.encoder_relative)):
        table.register_forward_hook(lambda _module, _args, bias: bias[heads.start : heads.stop])
    for path, module in stage.named_modules():
        if isinstance(module, Attention) and group.size() > stage.spec.kv_heads:
            _share_kv_head(module, stage.spec, shares["q"], group)
        elif isinstance(module, Linear):
            dim = PLAN[path.rpartition(".")[2]]
            module.weight = shard(f"{path}.weight", dim)
            if dim == OUTPUTS and module.bias is not None:
                module.bias = shard(f"{path}.bias", 0)
            module.project = partial(_column_parallel if dim == OUTPUTS else _row_parallel, module.project, group)
    return whole


def _shares(spec: ModelSpec, group: ProcessGroup, tables: ProcessGroup) -> dict[str, range]:
    """This rank's features of each logical parameter. Any past its end are padding."""

    def even(features: int, multiple: int = 1, over: ProcessGroup = group) -> range:
        share = multiple * math.ceil(features / (multiple * over.size()))
        return range(over.rank() * share, (over.rank() + 1) * share)

    own_heads = split_heads(spec, group.size())[group.rank()]
    queries, keys = (range(heads.start * spec.head_dim, heads.stop * spec.head_dim) for heads in own_heads)
    if group.size() > spec.kv_heads:
        keys = even(spec.kv_heads * spec.head_dim, KV_MULTIPLE)
    return {
        **dict.fromkeys(("q", "out"), queries),
        **dict.fromkeys(("k", "v"), keys),
        **dict.fromkeys(("gate", "up", "down"), even(spec.ffn_dim)),
        **dict.fromkeys(("embedding", "head"), even(spec.vocab_size, VOCABULARY_MULTIPLE, tables)),
    }


def _keep_shares(pieces: ParameterMap, name: str, dim: int, shares: dict[str, range]) -> nn.Parameter:
    """Narrow each piece of `name` to this rank's share, and return a parameter for them."""
    kept, shape = [], [0]
    for piece in pieces[name]:
        share = shares[piece.name.split(".")[-2]]
        kept.append(piece.narrow(dim, share.start, share.stop, row=shape[0]))
        size = [len(share) if axis == dim else length for axis, length in enumerate(piece.size)]
        shape = [shape[0] + size[0], *size[1:]]
    pieces[name] = [piece for piece in kept if piece]
    return nn.Parameter(torch.empty(shape, device="meta"))


def _share_kv_head(attention: Attention, spec: ModelSpec, queries: range, group: ProcessGroup) -> None:
    """With more ranks than KV heads, each rank computes some of K's and V's features, and gathers those of its head.

    Copying the head's weights to its ranks would spare that, but the copies' gradients would have to be kept equal.
    """
    project, width = attention.qkv.project, len(queries)
    first = queries.start // (attention.queries_per_key * spec.head_dim) * spec.head_dim

    def with_whole_head(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = project(x, weight, bias)
        k_and_v = gather_features(out[:, width:], group).chunk(2, dim=2)
        return torch.cat([out[:, :width], *(each.flatten(1).narrow(1, first, spec.head_dim) for each in k_and_v)], 1)

    attention.qkv.project = with_whole_head
    attention.queries_per_key = width // spec.head_dim


def _column_parallel(
    project: Projection, group: ProcessGroup, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    return project(gather_tokens(x, group), weight, bias)


def _row_parallel(project: Projection, group: ProcessGroup, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = scatter_tokens(project(x, weight, None), group)
    return out if bias is None else out + bias
