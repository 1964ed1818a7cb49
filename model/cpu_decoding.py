"""Decoding on a CPU, where a token costs one read of every weight, and some microseconds for every operator."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Linear, Projection
from .transformer import Head, Transformer

FP32_ROUNDING = 2**-24


def speed_up(model: Transformer, tokens: int) -> None:
    """For about that many `tokens`. The model must be in fp32, and is good for nothing but inference afterwards."""
    modules = [module for module in model.modules() if isinstance(module, Linear | Head)]
    # Packing a weight takes as long as it saves in some 50 tokens.
    pack = tokens >= 50 and "fbgemm" in torch.backends.quantized.supported_engines
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda module: _speed_up(module, pack), modules))
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            module.forward = partial(_rms_norm, module.weight, module.eps or 0.0, torch.zeros(()))
        elif isinstance(module, nn.Dropout):
            module.forward = lambda input: input


@torch.no_grad()
def _speed_up(module: Linear | Head, pack: bool) -> None:
    if pack and _fits_fp16(module.weight):
        module.project = _from_fp16(module.weight, getattr(module, "bias", None))
        module.weight = nn.Parameter(torch.empty(0))
    else:
        module.project = _on_all_threads


def _fits_fp16(weight: Tensor) -> bool:
    """With less error than fp32's own rounding. Weights that were published in bf16 or fp16 do."""
    return all((rows.half() - rows).norm() <= FP32_ROUNDING * rows.norm() for rows in weight.split(256))


def _from_fp16(weight: Tensor, bias: Tensor | None) -> Projection:
    """Half the bytes to read. FBGEMM widens them as it goes, and computes in fp32."""
    ops: Any = torch.ops.quantized
    packed, multiply = ops.linear_prepack_fp16(weight, bias), ops.linear_dynamic_fp16.default
    return lambda x, _weight, _bias: multiply(x, packed)


def _on_all_threads(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """BLAS may give a matrix-vector product one thread, but it shares out a batch of them."""
    if x.shape[0] > 1:
        return F.linear(x, weight, bias)
    parts = math.gcd(len(weight), torch.get_num_threads())
    out = torch.bmm(x.expand(parts, 1, -1), weight.view(parts, -1, weight.shape[1]).mT).view(1, -1)
    return out if bias is None else out + bias


def _rms_norm(weight: Tensor, eps: float, zero: Tensor, x: Tensor) -> Tensor:
    """For one token, two operators in place of seven."""
    if x.numel() > weight.numel():
        return F.rms_norm(x, weight.shape, weight, eps)
    return torch.addcmul(zero, x, weight, value=(torch.linalg.vector_norm(x).item() ** 2 / x.numel() + eps) ** -0.5)
