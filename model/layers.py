"""The block that every model family is built from. Activations are [tokens, features]: rows are laid end to end."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Mask, attend
from .rope import rotate
from .spec import ModelSpec

type Projection = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # (input, weight, bias) -> output


class Linear(nn.Module):
    """Several projections of one input as one matmul. `widths` names them, in the order of their rows."""

    def __init__(self, inputs: int, widths: dict[str, int], bias: bool) -> None:
        super().__init__()
        self.widths = widths
        self.weight = nn.Parameter(torch.empty(sum(widths.values()), inputs))
        self.bias = nn.Parameter(torch.empty(len(self.weight))) if bias else None
        self.project: Projection = F.linear  # fp8 replaces this, and tensor parallelism wraps it

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x, self.weight, self.bias)


def make_norm(spec: ModelSpec) -> nn.Module:
    return {"rms": nn.RMSNorm, "layer": nn.LayerNorm}[spec.norm](spec.dim, eps=spec.norm_eps)


def gelu(x: Tensor) -> Tensor:
    """GPT-2's tanh form."""
    if not torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    # The same function, since 1 + tanh(u) = 2 sigmoid(2u). Inductor's tanh is slow enough to limit the kernel.
    return x * torch.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "geglu": gelu,
    "gelu": gelu,
    "exact_gelu": F.gelu,
    "relu": F.relu,
}


class Attention(nn.Module):
    """With `cross`, the keys and values are those of another sequence, the memory."""

    def __init__(self, spec: ModelSpec, cross: bool = False) -> None:
        super().__init__()
        self.head_dim = spec.head_dim
        self.queries_per_key = spec.heads // spec.kv_heads
        self.unscaled = not spec.scale_attention
        widths, bias = spec.qkv_widths, spec.bias or spec.qkv_bias
        self.qkv = Linear(spec.dim, {"q": widths.pop("q")} if cross else widths, bias)
        self.kv = Linear(spec.dim, widths, bias) if cross else None
        self.q_norm = nn.RMSNorm(spec.head_dim, spec.norm_eps) if spec.qk_norm else None
        self.k_norm = nn.RMSNorm(spec.head_dim, spec.norm_eps) if spec.qk_norm else None
        self.out = Linear(spec.heads * spec.head_dim, {"out": spec.dim}, spec.bias)
        self.attend: Callable[[Tensor, Tensor, Tensor, Mask], Tensor] = attend  # a KV cache replaces this

    def forward(self, x: Tensor, mask: Mask, rotations: Tensor | None, memory: Tensor | None = None) -> Tensor:
        heads = self.qkv(x).unflatten(1, (-1, self.head_dim))
        if self.kv:
            q, (k, v) = heads, self.kv(memory).unflatten(1, (-1, self.head_dim)).chunk(2, dim=1)
        else:
            # Counted from the tensor, because a tensor-parallel rank holds only some of the heads.
            kv_heads = heads.shape[1] // (self.queries_per_key + 2)
            q, k, v = heads.split([kv_heads * self.queries_per_key, kv_heads, kv_heads], dim=1)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotations is not None:
            q, k = rotate(q, rotations), rotate(k, rotations)
            # As a view, V would keep the unrotated Q and K until the backward pass, where only their norms need them.
            v = v if self.q_norm else v.contiguous()
        if self.unscaled:
            q = q * math.sqrt(self.head_dim)  # every kernel divides by this
        return self.out(self.attend(q, k, v, mask).flatten(1))


class FeedForward(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.gated, self.activation = "gate" in spec.up_widths, ACTIVATIONS[spec.activation]
        self.up = Linear(spec.dim, spec.up_widths, spec.bias)
        self.down = Linear(spec.ffn_dim, {"down": spec.dim}, spec.bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gated:
            gate, up = self.up(x).chunk(2, dim=1)
            return self.down(self.activation(gate) * up)
        return self.down(self.activation(self.up(x)))


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, cross: bool = False) -> None:
        super().__init__()
        self.post_norm = spec.post_norm
        self.attention_norm = make_norm(spec)
        self.attention = Attention(spec)
        if cross:
            self.cross_norm = make_norm(spec)
            self.cross = Attention(spec, cross=True)
        self.ffn_norm = make_norm(spec)
        self.ffn = FeedForward(spec)
        self.dropout = nn.Dropout(spec.dropout)

    def forward(
        self, x: Tensor, mask: Mask, rotations: Tensor | None, memory: Tensor | None = None, across: Mask | None = None
    ) -> Tensor:
        x = self._residual(x, self.attention_norm, self.attention, mask, rotations)
        if memory is not None:
            x = self._residual(x, self.cross_norm, self.cross, across, None, memory)
        return self._residual(x, self.ffn_norm, self.ffn)

    def _residual(self, x: Tensor, norm: nn.Module, layer: nn.Module, *inputs: object) -> Tensor:
        if self.post_norm:
            return norm(x + self.dropout(layer(x, *inputs)))
        return x + self.dropout(layer(norm(x), *inputs))
