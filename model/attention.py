"""Causal attention within documents, on the best kernel for the device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import Batch
from .cpu_attention import attend_on_cpu


class Mask(NamedTuple):
    """Who attends to whom. Built once per batch and shared by the blocks."""

    seq_len: int
    documents: Tensor | None
    window: int  # how many keys a query sees at most, its own included

    @classmethod
    def of(cls, batch: Batch, window: int | None = None) -> "Mask":
        seq_len = batch.tokens.shape[1]
        if batch.documents is not None:
            # The number of documents changes with every batch, and must not trigger a recompilation.
            torch._dynamo.maybe_mark_dynamic(batch.documents, 0)
        return cls(seq_len, batch.documents, min(window or seq_len, seq_len))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    """Arguments and result are [tokens, heads, head_dim]. `k` and `v` may have fewer heads than `q`."""
    seq_len, documents, window = mask
    if q.device.type == "cpu":
        return attend_on_cpu(q, k, v, seq_len, window, documents)
    if documents is None:
        if window == seq_len:
            return _attend_rows(q, k, v, seq_len, allowed=None)
        documents = torch.arange(0, len(q) + 1, seq_len, dtype=torch.int32, device=q.device)
    if q.dtype == torch.bfloat16 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256:
        # The public varlen_attn wraps this kernel, but in torch 2.11 it does not take grouped heads.
        flash = torch.ops.aten._flash_attention_forward
        band = {"window_size_left": window - 1, "window_size_right": 0} if window < seq_len else {}
        return flash(q, k, v, documents, documents, seq_len, seq_len, 0.0, True, False, **band)[0]
    owner = torch.bucketize(torch.arange(len(q), device=q.device), documents, right=True).view(-1, 1, seq_len)
    return _attend_rows(q, k, v, seq_len, allowed=(owner[..., None] == owner[..., None, :]).tril().triu(1 - window))


def _attend_rows(q: Tensor, k: Tensor, v: Tensor, seq_len: int, allowed: Tensor | None) -> Tensor:
    if q.dtype == torch.float32 or allowed is not None:
        # The one kernel for these that does not store all the scores takes no grouped heads.
        k, v = (heads.repeat_interleave(q.shape[1] // heads.shape[1], dim=1) for heads in (k, v))
    q, k, v = (heads.unflatten(0, (-1, seq_len)).transpose(1, 2) for heads in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, allowed, is_causal=allowed is None, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)
