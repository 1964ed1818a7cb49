"""The shape of a model, and what follows from it by arithmetic alone."""

import math
from dataclasses import dataclass

from .errors import UserError, listing, require_choice, require_range


def divisors(number: int) -> list[int]:
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


@dataclass
class RopeScaling:
    """Slows the rotary frequencies by `factor`: all of them (`linear`), or only the slow ones (`llama3`)."""

    kind: str = "llama3"
    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_positions: int = 8192

    def __post_init__(self) -> None:
        require_choice("model.rope_scaling.kind", self.kind, ("llama3", "linear"))


@dataclass
class ModelSpec:
    pretrained: str | None = None
    family: str | None = None  # the Hugging Face architecture that an export prefers
    dim: int = 128
    layers: int = 4
    heads: int = 4
    kv_heads: int = 0  # 0: as many as `heads`
    head_dim: int = 0  # 0: dim / heads
    ffn_dim: int = 384
    vocab_size: int = 0  # 0: the tokenizer's
    max_positions: int | None = None
    norm: str = "rms"
    norm_eps: float = 1e-5
    positions: str = "rope"
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    activation: str = "swiglu"
    bias: bool = False
    qkv_bias: bool = False  # `bias` implies it
    qk_norm: bool = False
    sliding_window: int | None = None
    tie_embeddings: bool = False
    dropout: float = 0.0
    init_std: float = 0.02

    def __post_init__(self) -> None:
        require_range("model", self, "dim layers heads ffn_dim max_positions rope_theta sliding_window", 1)
        require_range("model", self, "kv_heads head_dim vocab_size norm_eps init_std", 0)
        require_range("model", self, "dropout", 0, below=1)
        require_choice("model.norm", self.norm, ("rms", "layer"))
        require_choice("model.positions", self.positions, ("rope", "learned"))
        require_choice("model.activation", self.activation, ("swiglu", "gelu"))
        if not self.head_dim and self.dim % self.heads:
            raise UserError(
                f"model.heads={self.heads} does not divide model.dim={self.dim}. "
                f"Set model.head_dim, or choose model.heads from: {listing(divisors(self.dim))}."
            )
        self.kv_heads = self.kv_heads or self.heads
        self.head_dim = self.head_dim or self.dim // self.heads
        if self.heads % self.kv_heads:
            raise UserError(
                f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}. "
                f"Choose model.kv_heads from: {listing(divisors(self.heads))}."
            )
        if self.positions == "rope" and self.head_dim % 2:
            raise UserError(f"RoPE needs an even head size, not {self.head_dim}. Set model.head_dim to an even number.")
        if self.positions == "learned" and self.max_positions is None:
            raise UserError("model.positions=learned needs model.max_positions, the length of its table.")

    @property
    def qkv_widths(self) -> dict[str, int]:
        kv_width = self.kv_heads * self.head_dim
        return {"q": self.heads * self.head_dim, "k": kv_width, "v": kv_width}

    @property
    def up_widths(self) -> dict[str, int]:
        return dict.fromkeys(("gate", "up") if self.activation == "swiglu" else ("up",), self.ffn_dim)

    @property
    def blocks(self) -> int:
        return self.layers

    @property
    def block_matrices(self) -> list[tuple[int, int]]:
        widths = *self.qkv_widths.values(), self.heads * self.head_dim, *self.up_widths.values(), self.ffn_dim
        return [(width, self.dim) for width in widths]

    @property
    def block_weights(self) -> int:
        """Entries in one block's matrices."""
        return sum(rows * columns for rows, columns in self.block_matrices)

    @property
    def head_weights(self) -> int:
        return self.dim * self.vocab_size

    @property
    def position_weights(self) -> int:
        return self.dim * (self.max_positions or 0) if self.positions == "learned" else 0

    @property
    def parameters_by_component(self) -> dict[str, int]:
        qkv, up = sum(self.qkv_widths.values()), sum(self.up_widths.values())
        attention = self.dim * (qkv + self.heads * self.head_dim) + qkv * (self.bias or self.qkv_bias)
        norms = (2 * self.layers + 1) * self.dim * (2 if self.norm == "layer" else 1)
        return {
            "attention": self.layers * (attention + self.dim * self.bias),
            "ffn": self.layers * (self.dim * (up + self.ffn_dim) + (up + self.dim) * self.bias),
            "embeddings": self.head_weights * (1 if self.tie_embeddings else 2) + self.position_weights,
            "norms": norms + self.layers * 2 * self.head_dim * self.qk_norm,
        }

    @property
    def parameter_count(self) -> int:
        return sum(self.parameters_by_component.values())

    @property
    def cached_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    def attention_flops(self, seq_len: int) -> int:
        """Per token and block, forward and backward. Causal attention counts at half."""
        unseen = max(seq_len - (self.sliding_window or seq_len), 0)
        return 6 * self.heads * self.head_dim * (seq_len - unseen**2 // seq_len)

    def block_flops(self, seq_len: int) -> int:
        """Per token, forward and backward, without recomputation."""
        return 6 * self.block_weights + self.attention_flops(seq_len)

    @property
    def head_flops(self) -> int:
        return 6 * self.head_weights

    def flops_per_token(self, seq_len: int) -> int:
        return self.layers * self.block_flops(seq_len) + self.head_flops
