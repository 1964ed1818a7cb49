"""Data parallelism, through FSDP2."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from ..model.parameters import ParameterMap, rows_of
from ..model.transformer import Transformer
from .deferral import Product
from .gloo import DirectAllGather, DirectReduceScatter
from .gradients import add_weight_gradient
from .layout import Layout
from .mesh import Mesh
from .vocabulary import ShardedEmbedding


def shard_data(stage: Transformer, pieces: ParameterMap, mesh: Mesh, layout: Layout, dtype: torch.dtype) -> None:
    """Keep this rank's rows of each parameter in fp32, and gather them in `dtype` to compute. Updates `pieces`."""
    tables = [table for table in (stage.embedding, stage.head) if table]
    # If the vocabulary is spread, no other rank has these rows.
    ignored = {parameter for table in tables if table.copies for parameter in table.parameters()}
    for name, parameter in stage.named_parameters():
        if parameter not in ignored:
            share = math.ceil(len(parameter) / layout.dp_shard)
            pieces[name] = rows_of(pieces[name], mesh.dp_shard.rank() * share, share)

    # Casting inputs would round the rotary tables.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # FSDP wants one gradient dtype per unit and the vocabulary tables' is fp32, so they share a unit with nothing else.
    # If they are tied or small, they are left to the stage's own unit.
    if ignored or (len(tables) == 2 and (stage.spec.tie_embeddings or _entries(tables) < layout.unit_entries)):
        tables = []
    blocks = list(stage.blocks.values())
    encoder = filter(None, (*blocks[: stage.encoder_blocks], stage.encoder_norm))
    rest = filter(None, (*blocks[stage.encoder_blocks :], stage.norm, stage.transform))
    runs = [*_runs_of(encoder, layout.unit_entries), *_runs_of(rest, layout.unit_entries)]
    # The gradients of what comes before the blocks are complete only when the whole backward pass is.
    early = stage.front_end, stage.positions, stage.token_types, stage.embedding_norm
    early += stage.relative, stage.encoder_relative
    for modules in (*([module] for module in (*tables, *early) if module and _entries([module])), *runs):
        fully_shard(modules, mesh=mesh.fsdp, mp_policy=policy, reshard_after_forward=layout.zero == 3)
    fully_shard(stage, mesh=mesh.fsdp, mp_policy=policy, reshard_after_forward=False, ignored_params=ignored)
    for table in tables:
        cast(FSDPModule, table).set_unshard_in_backward(False)  # their backward passes read no weights

    for unit in _units(stage) if layout.copies > 1 else ():
        # Gradients are summed, not averaged: ranks hold different numbers of targets.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        if mesh.device.type == "cpu":
            unit.set_custom_all_gather(cast(Any, DirectAllGather()))
            unit.set_custom_reduce_scatter(cast(Any, DirectReduceScatter()))


def before_backward(stage: Transformer, zero: int, last: bool, whole: bool = True) -> None:
    """Say what to reduce and free after this microbatch. The `last` one of a step does everything.

    A pass that is not `whole` leaves the matrices' gradients, and so all reductions, to `add_and_reduce`.
    """
    if isinstance(stage.embedding, ShardedEmbedding):
        stage.embedding.in_last_backward = last
    if isinstance(stage, FSDPModule):
        stage.set_is_last_backward(last and whole)
        stage.set_requires_gradient_sync((last or zero >= 2) and whole)
        stage.set_reshard_after_backward((last and whole) or zero == 3)


def add_and_reduce(stage: Transformer, products: list[Product], zero: int, last: bool) -> None:
    """The second half of a backward pass. A unit is reduced as soon as it is complete, as in a whole pass."""
    # FSDP reduces only from autograd's hooks. Like torch's own schedules, we call those by their private names.
    state: Any = fully_shard.state  # pyright: ignore[reportFunctionMemberAccess]
    reducing = isinstance(stage, FSDPModule) and (last or zero >= 2)
    before_backward(stage, zero, last)
    products.reverse()
    while products:  # each is freed once it is used
        unit = state(products[-1].owner)
        add_weight_gradient(*products.pop()[1:])
        if reducing and unit and not (products and state(products[-1].owner) is unit):
            unit._fsdp_param_group.post_backward()
    if reducing:
        state(stage)._root_post_backward_final_callback()


def free_gathered_weights(stage: Transformer) -> None:
    for unit in _units(stage):
        unit.reshard()


def _runs_of(modules: Iterable[nn.Module], entries: int) -> Iterator[list[nn.Module]]:
    run: list[nn.Module] = []
    for module in modules:
        run.append(module)
        if _entries(run) >= entries:
            yield run
            run = []
    if run:
        yield run


def _entries(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def _units(stage: Transformer) -> Iterator[FSDPModule]:
    return (module for module in stage.modules() if isinstance(module, FSDPModule))
