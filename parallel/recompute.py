"""Activation recomputation: less memory, for some of the forward pass done twice."""

import logging
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ..model.transformer import Transformer

_aten = torch.ops.aten
# What `selective` keeps. It repeats only norms, activations, RoPE and gathers, which cost next to no FLOPs.
COSTLY = [
    _aten.mm.default,
    _aten.addmm.default,
    _aten._scaled_mm.default,
    _aten._flash_attention_forward.default,
    _aten._scaled_dot_product_cudnn_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.shardline.cpu_attention.default,
    torch.ops._c10d_functional.reduce_scatter_tensor.default,
]
_selective: Any = partial(create_selective_checkpoint_contexts, COSTLY)
_selective.cache_hash = str(COSTLY)  # without one, the compiler would trace the backward pass at every start
_OPTIONS = {"selective": {"context_fn": _selective}, "full": {}}
if torch.__version__ >= "2.16":  # ZeRO-3's hooks look for weights, and what `selective` keeps is never one
    _OPTIONS["selective"]["respect_saved_tensors_hooks"] = False
# Compiling `selective` warns on every rank against operators that work in place, of which a block has none.
logging.getLogger("torch._higher_order_ops.wrap").addFilter(lambda record: "context_fn" not in str(record.msg))


def recompute_blocks(stage: Transformer, mode: str) -> None:
    for block in stage.blocks.values() if mode != "none" else ():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **_OPTIONS[mode])
