"""The recipe that turns a model's spec into this rank's part of it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.parameters import ParameterMap, Piece, map_parameters, place
from ..model.spec import ModelSpec
from ..model.transformer import Transformer
from .compile import compile_stage
from .data import shard_data
from .fp8 import use_fp8
from .layout import Layout, split_layers
from .mesh import Mesh
from .pipeline import Pipeline
from .precision import COMPUTE_DTYPES
from .recompute import recompute_blocks
from .shards import Shard
from .tensor import shard_tensors


@dataclass
class ParallelModel:
    spec: ModelSpec
    mesh: Mesh
    dtype: torch.dtype
    pipeline: Pipeline
    shards: list[Shard]

    def weights(self, owned: bool = False) -> Iterator[tuple[Piece, Tensor]]:
        """With `owned`, each piece is on one rank only."""
        for shard in self.shards:
            if shard.owned or not owned:
                yield from place(shard.pieces, shard.weight)


def parallelize(
    spec: ModelSpec, layout: Layout, mesh: Mesh, *, seq_len: int, precision: str, compile: bool
) -> ParallelModel:
    """The weights come back as zeros, to be initialised or loaded. No rank ever holds more than its part."""
    dtype = COMPUTE_DTYPES[precision]
    split = split_layers(spec, seq_len, layout.stages)
    stages, shards = {}, []
    for index in layout.stages_of(mesh.pp.rank()):
        with torch.device("meta"):
            stage = Transformer(spec, split[index], first=index == 0, last=index == layout.stages - 1)
        pieces = map_parameters(stage)
        if precision == "fp8":
            use_fp8(stage)
        whole_on_tp = shard_tensors(stage, pieces, mesh.tp, mesh.device)
        recompute_blocks(stage, layout.recompute)
        if compile:
            compile_stage(stage, mesh)
        shard_data(stage, pieces, mesh, layout, dtype)
        shards += _materialise(stage, pieces, whole_on_tp, mesh)
        stages[index] = stage

    hidden = torch.empty(layout.micro_batch_size * seq_len // layout.tp, spec.dim, dtype=dtype, device="meta")
    return ParallelModel(spec, mesh, dtype, Pipeline(stages, mesh, layout, hidden), shards)


def _materialise(stage: Transformer, pieces: ParameterMap, whole_on_tp: set[str], mesh: Mesh) -> list[Shard]:
    stage.to_empty(device=mesh.device)
    stage.tie_head()  # to_empty gives each module a parameter of its own
    shards = []
    for name, parameter in stage.named_parameters():
        shared_over = [mesh.tp] if name in whole_on_tp else []
        if mesh.first_and_last and stage.spec.tie_embeddings and name in ("embedding.weight", "head.weight"):
            shared_over.append(mesh.first_and_last)
        owned = all(group.rank() == 0 for group in (mesh.dp_replicate, *shared_over))
        shards.append(Shard(parameter, pieces[name], name.startswith("blocks."), shared_over, owned))
        shards[-1].weight.zero_()  # padding gets no gradient, so it stays zero
    return shards
