"""The recipe that turns a model's spec into this rank's part of it."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..model.parameters import ParameterMap, map_parameters
from ..model.transformer import Transformer
from .compile import compile_stage
from .context import shard_context
from .data import shard_data
from .deferral import split_linear_layers
from .fp8 import use_fp8
from .layout import Layout
from .masters import round_parameter
from .mesh import Mesh
from .model import ParallelModel
from .pipeline import Pipeline
from .precision import COMPUTE_DTYPES
from .recompute import recompute_blocks
from .shards import Shard
from .stages import split_layers
from .tensor import shard_tensors
from .vocabulary import ShardedEmbedding
from .workload import Workload


def parallelize(work: Workload, layout: Layout, mesh: Mesh, tuning: dict[str, Any] | None = None) -> ParallelModel:
    """The weights come back as zeros, to be initialised or loaded. `tuning` has keys of DeepSpeed's config."""
    spec, dtype, split = work.spec, COMPUTE_DTYPES[work.precision], split_layers(work, layout)
    stages, shards = {}, []
    for index in layout.stages_of(mesh.pp.rank()):
        with torch.device("meta"):
            stage = Transformer(spec, split[index], first=index == 0, last=index == layout.stages - 1)
        pieces = map_parameters(stage)
        if work.precision == "fp8":
            use_fp8(stage)
        if layout.defers_weight_gradients:
            split_linear_layers(stage)
        whole_on_tp = shard_tensors(stage, pieces, mesh, work.spreads_vocabulary(layout))
        if isinstance(stage.embedding, ShardedEmbedding):
            stage.embedding.waits, stage.embedding.dtype = work.embedding_waits(layout), dtype
        shard_context(stage, mesh.cp)
        recompute_blocks(stage, layout.recompute)
        if work.compile:
            compile_stage(stage, mesh, work.device_type)
        if layout.engine == "deepspeed":
            from .zero import shard_with_deepspeed  # an extra, and slow to import

            return shard_with_deepspeed(stage, pieces, whole_on_tp, mesh, layout, dtype, tuning or {})
        if work.uses_fsdp(layout):
            shard_data(stage, pieces, mesh, layout, dtype)
        shards += _materialise(stage, pieces, whole_on_tp, mesh, dtype)
        stages[index] = stage
    return ParallelModel(spec, mesh, dtype, Pipeline(stages, mesh, layout, dtype, shards), shards)


def _materialise(
    stage: Transformer, pieces: ParameterMap, whole_on_tp: set[str], mesh: Mesh, dtype: torch.dtype
) -> list[Shard]:
    stage.to_empty(device=mesh.device)
    stage.tie_head()  # to_empty gives each module a parameter of its own
    shards = []
    for name, parameter in stage.named_parameters():
        shared_over = [mesh.tp] if name in whole_on_tp else []
        if mesh.first_and_last and stage.spec.tie_embeddings and name in ("embedding.weight", "head.weight"):
            shared_over.append(mesh.first_and_last)
        owned = all(group.rank() == 0 for group in (mesh.dp_replicate, *shared_over))
        # FSDP rounds its own as it gathers them, and the embedding the rows that it reads.
        only_read = name == "embedding.weight" and not (stage.head and stage.spec.tie_embeddings)
        rounded = None
        if dtype != torch.float32 and not isinstance(parameter, DTensor) and not only_read:
            rounded, parameter = parameter, round_parameter(parameter, dtype)
        shards.append(Shard(parameter, pieces[name], name.startswith("blocks."), shared_over, owned, rounded=rounded))
        shards[-1].weight.zero_()  # padding gets no gradient, so it stays zero
    return shards
