"""Data parallelism through DeepSpeed's ZeRO, in place of FSDP.

DeepSpeed partitions the fp32 weights, reduces the gradients, offloads, and gathers. Its partitions are presented as
ordinary shards, so the norm, the update and checkpoints are those of the other engine. They can be reached only by
private names, all of which are in this file.
"""

import logging
import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..model.attention import Mask
from ..model.batch import Batch
from ..model.layers import Block
from ..model.parameters import ParameterMap, flat_boxes
from ..model.transformer import HeadTransform, Transformer
from .layout import Layout
from .mesh import Mesh
from .model import ParallelModel
from .pipeline import Pipeline
from .shards import Shard
from .vocabulary import FusedHead, ShardedEmbedding


def shard_with_deepspeed(
    stage: Transformer,
    pieces: ParameterMap,
    whole_on_tp: set[str],
    mesh: Mesh,
    layout: Layout,
    dtype: torch.dtype,
    tuning: dict[str, Any],
) -> ParallelModel:
    deepspeed, shapes = _import_for(mesh.device), {name: tuple(each.shape) for name, each in stage.named_parameters()}
    config = _config(layout, dtype, sum(map(math.prod, stage.spec.block_matrices())) // layout.tp, tuning)
    for table in (stage.embedding, stage.head):
        assert isinstance(table, ShardedEmbedding | FusedHead)
        table.through_autograd = True
    _materialise(deepspeed, stage, mesh, config, dtype)

    # In a group of their own, the parameters that are whole are cut alike on all tensor-parallel ranks.
    named = dict(stage.named_parameters())
    groups = [{"params": [named[name] for name in named if (name in whole_on_tp) == whole]} for whole in (False, True)]
    engine = deepspeed.initialize(model=stage, optimizer=_NoUpdate(groups), config=config, mpu=_groups_of(mesh))[0]
    pipeline = _ZeroPipeline(engine, mesh, layout, dtype)

    shards: list[Shard] = []
    for name, parameter in named.items():
        first, master = _partition(parameter)
        shared_over = [mesh.tp] if name in whole_on_tp else []
        owned = all(group.rank() == 0 for group in shared_over)
        pipeline.masters[parameter] = master.zero_()
        for part, shape, within in flat_boxes(pieces[name], shapes[name], first, len(master)):
            shards.append(
                _Box(parameter, within, name.startswith("blocks."), shared_over, owned, pipeline, part, shape)
            )
    return _ZeroModel(stage.spec, mesh, dtype, pipeline, shards)


def _import_for(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ.setdefault("LOCAL_RANK", "0")
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # it uses those, at every call
    # Or it spends minutes compiling a CPU all-reduce that only its inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    return deepspeed


def _config(layout: Layout, dtype: torch.dtype, block: int, tuning: dict[str, Any]) -> dict[str, Any]:
    # DeepSpeed's own sizes would keep a model of a billion parameters whole. These are about those of an FSDP unit.
    bucket = max(block, layout.unit_entries) // 8 * 8
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": layout.micro_batch_size,
        "gradient_accumulation_steps": 2,  # any number over 1: each pass is told whether it is the last
        "gradient_clipping": 0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": layout.zero,
            "reduce_bucket_size": bucket,
            "sub_group_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": 2 * bucket,
            "stage3_max_reuse_distance": 0,
            "offload_optimizer": {"device": "cpu" if layout.offload else "none"},
        },
    }
    for key, value in tuning.items():
        *sections, name = key.split(".")
        reduce(lambda parent, section: parent.setdefault(section, {}), sections, config)[name] = value
    return config


def _materialise(deepspeed: Any, stage: Transformer, mesh: Mesh, config: dict[str, Any], dtype: torch.dtype) -> None:
    """Under ZeRO-3 each module is partitioned before the next gets memory."""
    for module in (*(child for child in stage.children() if child is not stage.blocks), *stage.blocks.values()):
        if module is stage.head and stage.spec.tie_embeddings:
            module.weight = None  # pyright: ignore[reportAttributeAccessIssue, reportArgumentType]
        module.to(dtype).to_empty(device=mesh.device)
        if config["zero_optimization"]["stage"] == 3:
            deepspeed.zero.Init(module, mesh.dp_shard, config_dict_or_path=config, mpu=_groups_of(mesh), dtype=dtype)
    stage.tie_head()
    if config["zero_optimization"]["stage"] == 3:
        for block in stage.blocks.values():
            block.forward = partial(_without_holding_weights, block, block.forward)
        # These are gathered whole, with no hooks inside what is compiled.
        deepspeed.utils.set_z3_leaf_modules(stage, [Block, HeadTransform], raise_if_not_found=False)


def _without_holding_weights(block: nn.Module, forward: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Autograd saves views of the gathered weights, which would keep them all in memory after DeepSpeed has let go."""
    gathered = {(weight.data_ptr(), weight.numel()): weight for weight in block.parameters()}

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        weight, view = gathered.get((tensor.data_ptr(), tensor.numel())), (tensor.shape, tensor.stride())
        return tensor.detach().detach if weight is None else lambda: weight.detach().as_strided(*view)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        # DeepSpeed's hooks have replaced the inputs with tensors that lack their marks.
        return forward(*(each.marked() if isinstance(each, Mask) else each for each in inputs))


def _groups_of(mesh: Mesh) -> SimpleNamespace:
    """As Megatron-LM would tell them."""
    answers = {}
    for kind, group in (("data", mesh.dp_shard), ("model", mesh.tp)):
        answers[f"get_{kind}_parallel_group"] = lambda group=group: group
        answers[f"get_{kind}_parallel_rank"] = group.rank
        answers[f"get_{kind}_parallel_world_size"] = group.size
    return SimpleNamespace(**answers)


class _NoUpdate(torch.optim.Optimizer):
    """DeepSpeed's step then only hands out the weights, which ours has updated."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__([group for group in groups if group["params"]], {"lr": 0.0})

    def step(self, closure: Any = None) -> Any:
        return None


def _partition(parameter: Any) -> tuple[int, Tensor]:
    """Where this rank's part of the flattened parameter begins, and its fp32 weights."""
    if hasattr(parameter, "ds_id"):
        master = parameter._z3_optimizer._get_fp32_opt_state_partition(parameter, False)[0].detach()
        return parameter.ds_process_group.rank() * len(master), master
    if mapping := parameter._hp_mapping:
        return mapping.lp_fragment_address.start, mapping.hp_fragment.detach()
    return 0, torch.empty(0)


def _partition_gradient(parameter: Any) -> Tensor:
    if hasattr(parameter, "ds_id"):
        return parameter._z3_optimizer._get_fp32_grad_state_partition(parameter, False)[0]
    gradient = parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group).flatten()
    own = parameter._hp_mapping.lp_fragment_address
    return gradient if len(gradient) == own.numel else gradient.narrow(0, own.start, own.numel)


class _ZeroPipeline(Pipeline):
    def __init__(self, engine: Any, mesh: Mesh, layout: Layout, dtype: torch.dtype) -> None:
        super().__init__({0: engine.module}, mesh, layout, dtype, shards=())
        self.engine = engine
        self.masters: dict[nn.Parameter, Tensor] = {}
        self.gradients: dict[nn.Parameter, Tensor] = {}
        self.has_weights = False

    def forward_backward(self, microbatches: Sequence[Batch]) -> Tensor:
        self._take_first_weights()
        losses = []
        for number, batch in enumerate(microbatches, 1):
            self.engine.set_gradient_accumulation_boundary(number == len(microbatches))
            losses.append(self.engine(batch))
            self.engine.backward(losses[-1], scale_wrt_gas=False)
        for parameter, master in self.masters.items():
            if len(master):  # DeepSpeed averages over the ranks, and we sum
                self.gradients[parameter] = _partition_gradient(parameter).detach().float().mul_(self.layout.copies)
        return self._total(losses)

    def forward(self, batch: Batch) -> Tensor | None:
        self._take_first_weights()
        return super().forward(batch)

    def _take_first_weights(self) -> None:
        """The shards were initialised or loaded after DeepSpeed had made its copies to compute with."""
        if self.has_weights:
            return
        self.has_weights = True
        if self.layout.zero < 3:
            return self.engine.optimizer.update_lp_params()
        self.engine.optimizer._partition_all_parameters()
        for parameter, master in self.masters.items():
            cast(Any, parameter).ds_tensor.copy_(master)


@dataclass(eq=False)
class _Box(Shard):
    pipeline: _ZeroPipeline
    part: slice  # of the parameter's partition
    shape: tuple[int, ...]

    @property
    def weight(self) -> Tensor:
        return self.pipeline.masters[self.parameter][self.part].view(self.shape)

    @property
    def gradient(self) -> Tensor:
        return self.pipeline.gradients[self.parameter][self.part].view(self.shape)


class _ZeroModel(ParallelModel):
    def end_step(self) -> None:
        assert isinstance(self.pipeline, _ZeroPipeline)
        self.pipeline.gradients.clear()
        self.pipeline.engine.step()
