"""What is to be trained, and how much of it falls to one rank. Memory and speed are predicted from this."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..model.spec import ModelSpec
from .layout import Layout, context_heads, padded_vocabulary, split_heads

# For one chunk of the loss. A GPU needs long chunks to fill its cores; a CPU gains from ones that stay in its cache.
LOGITS_BYTES = {"cuda": 2**31, "cpu": 2**23}


def loss_chunk_tokens(rows: int, dim: int, itemsize: int, device_type: str) -> int:
    """Each chunk costs a pass over the head's gradient, so a chunk of logits is at least as large as that."""
    return max(4 * dim, LOGITS_BYTES[device_type] // rows) // itemsize


class Share(NamedTuple):
    """Widths on the fullest tensor-parallel rank, per token that it sees."""

    q: int
    kv: int  # of K, and of V
    up: int
    ffn: int
    attending_q: int  # over all context-parallel ranks, with their padding and copies
    attending_kv: int
    block: int  # entries of a block's matrices
    vocabulary: int


@dataclass(frozen=True)
class Workload:
    spec: ModelSpec
    seq_len: int
    batch_size: int
    precision: str = "bf16"
    device_type: str = "cuda"
    optimizer: str = "adamw"
    compile: bool = True

    @property
    def itemsize(self) -> int:
        return 4 if self.precision == "fp32" else 2

    def tokens(self, layout: Layout) -> int:
        """Of a microbatch, that a rank sees in attention's projections, the FFN and the head."""
        return layout.micro_batch_size * self.seq_len // layout.cp

    def uses_fsdp(self, layout: Layout) -> bool:
        return layout.copies > 1 or self.precision != "fp32"

    def share(self, layout: Layout) -> Share:
        if (key := (layout.tp, layout.cp)) not in self._shares:
            self._shares[key] = self._share(*key)
        return self._shares[key]

    @cached_property
    def _shares(self) -> dict[tuple[int, int], Share]:
        return {}

    def _share(self, tp: int, cp: int) -> Share:
        spec = self.spec
        heads, kv_heads = max((len(queries), len(keys)) for queries, keys in split_heads(spec, tp))
        q, kv, ffn = heads * spec.head_dim, kv_heads * spec.head_dim, math.ceil(spec.ffn_dim / tp)
        up, stored_kv = ffn * len(spec.up_widths), kv if tp <= spec.kv_heads else spec.kv_heads * spec.head_dim // tp
        attending = (count * cp * spec.head_dim for count in context_heads(heads, kv_heads, cp))
        block = spec.dim * (2 * q + 2 * stored_kv + up + ffn)
        return Share(q, kv, up, ffn, *attending, block=block, vocabulary=padded_vocabulary(spec, tp))
