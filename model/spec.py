"""The shape of a model, and what follows from it by arithmetic alone."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .errors import UserError, listing, require_choice, require_range


def divisors(number: int) -> list[int]:
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


class Stack(NamedTuple):
    """Blocks of one kind: an encoder's, or a decoder's."""

    blocks: int
    length: int  # their tokens in a row
    source: int  # the tokens in a row that they attend to across
    causal: bool

    @property
    def cross(self) -> bool:
        return self.source > 0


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
    encoder_layers: int = 0  # before those, which then attend to the encoder's output
    causal: bool = True  # False: an encoder alone, which learns masked tokens
    features: int = 0  # of each of the encoder's inputs. 0: they are tokens
    decoder_start: int | None = None  # the first token of a decoder behind an encoder. None: the tokenizer's EOS
    heads: int = 4
    kv_heads: int = 0  # 0: as many as `heads`
    head_dim: int = 0  # 0: dim / heads
    ffn_dim: int = 384
    vocab_size: int = 0  # 0: the tokenizer's
    max_positions: int | None = None
    norm: str = "rms"
    norm_eps: float = 1e-5
    post_norm: bool = False
    positions: str = "rope"
    relative_buckets: int = 32
    relative_distance: int = 128
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    activation: str = "swiglu"
    bias: bool = False
    qkv_bias: bool = False  # `bias` implies it
    qk_norm: bool = False
    sliding_window: int | None = None
    tie_embeddings: bool = False
    token_types: int = 0
    embedding_norm: bool = False
    head_transform: bool = False
    scale_embeddings: bool = False
    scale_attention: bool = True
    scale_head: bool = False
    dropout: float = 0.0
    label_smoothing: float = 0.0
    init_std: float = 0.02

    def __post_init__(self) -> None:
        require_range("model", self, "dim layers heads ffn_dim max_positions rope_theta sliding_window", 1)
        require_range("model", self, "kv_heads head_dim vocab_size norm_eps init_std", 0)
        require_range("model", self, "encoder_layers features token_types decoder_start", 0)
        require_range("model", self, "relative_buckets", 4, most=self.relative_distance)
        require_range("model", self, "dropout label_smoothing", 0, below=1)
        require_choice("model.norm", self.norm, ("rms", "layer"))
        require_choice("model.positions", self.positions, ("rope", "learned", "sinusoidal", "relative"))
        require_choice("model.activation", self.activation, ("swiglu", "geglu", "gelu", "exact_gelu", "relu"))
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
        if self.encoder_layers and not self.causal:
            raise UserError("model.causal=false makes the model an encoder alone. Set model.encoder_layers=0 with it.")
        if self.features and (not self.encoder_layers or self.token_types):
            raise UserError(
                "model.features are an encoder's input. They need model.encoder_layers, and no token_types."
            )
        if self.sliding_window and not self.is_decoder_only:
            raise UserError("model.sliding_window is for decoder-only models.")

    @property
    def qkv_widths(self) -> dict[str, int]:
        kv_width = self.kv_heads * self.head_dim
        return {"q": self.heads * self.head_dim, "k": kv_width, "v": kv_width}

    @property
    def up_widths(self) -> dict[str, int]:
        return dict.fromkeys(("gate", "up") if self.activation.endswith("glu") else ("up",), self.ffn_dim)

    @property
    def blocks(self) -> int:
        return self.encoder_layers + self.layers

    @property
    def is_decoder_only(self) -> bool:
        return self.causal and not self.encoder_layers

    def first_input(self, eos: int) -> int:
        """Of a decoder behind an encoder."""
        return eos if self.decoder_start is None else self.decoder_start

    def block_matrices(self, cross: bool = False) -> list[tuple[int, int]]:
        attention = (*self.qkv_widths.values(), self.heads * self.head_dim) * (1 + cross)
        return [(width, self.dim) for width in (*attention, *self.up_widths.values(), self.ffn_dim)]

    @property
    def head_weights(self) -> int:
        return self.dim * self.vocab_size

    @property
    def input_weights(self) -> int:
        """Those before the blocks, other than the embedding and its norm."""
        positions = {
            "learned": self.dim * (self.max_positions or 0),
            "relative": self.relative_buckets * self.heads * (1 + bool(self.encoder_layers)),
        }
        return positions.get(self.positions, 0) + self.dim * (self.token_types + self.features + bool(self.features))

    @property
    def parameters_by_component(self) -> dict[str, int]:
        qkv, up = sum(self.qkv_widths.values()), sum(self.up_widths.values())
        attention = self.dim * (qkv + self.heads * self.head_dim + self.bias) + qkv * (self.bias or self.qkv_bias)
        attentions, stacks = self.blocks + self.layers * bool(self.encoder_layers), 1 + bool(self.encoder_layers)
        norms = attentions + self.blocks + stacks * (not self.post_norm) + self.embedding_norm + self.head_transform
        tables = self.head_weights * (1 if self.tie_embeddings else 2) + self.input_weights
        return {
            "attention": attentions * attention,
            "ffn": self.blocks * (self.dim * (up + self.ffn_dim) + (up + self.dim) * self.bias),
            "embeddings": tables + (self.dim * (self.dim + 1) + self.vocab_size) * self.head_transform,
            "norms": norms * self.dim * (2 if self.norm == "layer" else 1)
            + attentions * 2 * self.head_dim * self.qk_norm,
        }

    @property
    def parameter_count(self) -> int:
        return sum(self.parameters_by_component.values())

    @property
    def cached_values_per_token(self) -> int:
        """In generation. A source's token takes as many."""
        return 2 * self.layers * self.kv_heads * self.head_dim * self.causal

    def stacks(self, seq_len: int, source_len: int) -> list[Stack]:
        if not self.encoder_layers:
            return [Stack(self.layers, seq_len, 0, self.causal)]
        return [Stack(self.encoder_layers, source_len, 0, False), Stack(self.layers, seq_len, source_len, True)]

    def matmul_flops(self, stack: Stack) -> int:
        """Of one block and one row, forward and backward."""
        q, kv = (2 * self.dim * count * self.head_dim for count in (self.heads, self.kv_heads))
        own = sum(map(math.prod, self.block_matrices()))
        return 6 * (stack.length * (own + q * stack.cross) + stack.source * kv)

    def attention_flops(self, stack: Stack) -> int:
        """Likewise. Causal attention counts at half."""
        unseen = max(stack.length - (self.sliding_window or stack.length), 0)
        pairs = stack.length**2 - unseen**2 if stack.causal else 2 * stack.length**2
        return 6 * self.heads * self.head_dim * (pairs + 2 * stack.length * stack.source)
