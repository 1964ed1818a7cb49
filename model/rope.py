"""Rotary positions. Feature i pairs with i + head_dim / 2, as in Hugging Face's weights."""

import math

import torch
from torch import Tensor

from .spec import ModelSpec


def rotations(spec: ModelSpec, positions: Tensor) -> Tensor:
    """Cosines and sines, [2, tokens, 1, head_dim / 2]. Always fp32: half precision cannot tell far positions apart."""
    exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32, device=positions.device) / spec.head_dim
    frequencies = 1.0 / spec.rope_theta**exponents
    if scaling := spec.rope_scaling:
        turns = scaling.original_positions * frequencies / (2 * math.pi)
        kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept * (scaling.kind == "llama3"))
    angles = positions.reshape(-1, 1, 1) * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    """`heads` is [tokens, heads, head_dim]."""
    cos, sin = rotations
    first, second = heads.float().chunk(2, dim=-1)
    halves = first * cos - second * sin, second * cos + first * sin
    return torch.cat([half.to(heads.dtype) for half in halves], dim=-1)
