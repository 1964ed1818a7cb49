"""Attention within documents, on the best kernel for the device and the mask."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import Batch
from .cpu_attention import attend_on_cpu
from .relative import bias_between

HIDDEN = -1e30  # finite, since the padding of a target may have no source to attend to


class Mask(NamedTuple):
    """Who attends to whom. Built once per batch and shared by the blocks."""

    seq_len: int
    documents: Tensor | None
    window: int  # how many keys a query sees at most, its own included
    causal: bool = True
    bias: Tensor | None = None  # from `RelativeBias`
    source: "Mask | None" = None  # of the keys, if they are other tokens than the queries

    @classmethod
    def of(cls, batch: Batch, window: int | None = None, causal: bool = True, bias: Tensor | None = None) -> "Mask":
        seq_len = batch.tokens.shape[1]
        return cls(seq_len, batch.documents, min(window or seq_len, seq_len), causal, bias).marked()

    def marked(self) -> "Mask":
        """The number of documents changes with every batch, and must not trigger a recompilation."""
        for mask in (self, self.source):
            if mask and mask.documents is not None:
                torch._dynamo.maybe_mark_dynamic(mask.documents, 0)
        return self

    @classmethod
    def across(cls, batch: Batch, source: Batch) -> "Mask":
        return cls.of(batch, causal=False)._replace(source=cls.of(source))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    """Arguments and result are [tokens, heads, head_dim]. `k` and `v` may have fewer heads than `q`."""
    seq_len, documents, window, causal, bias, source = mask
    keys = source or mask
    if bias is None and causal and q.device.type == "cpu":
        return attend_on_cpu(q, k, v, seq_len, window, documents)
    if bias is None and documents is None and keys.documents is None and window == seq_len:
        return _attend_rows(q, k, v, mask, added=None)
    # With rows of one token, the kernel would take every document to have one, and some are empty.
    suits_flash = q.dtype == torch.bfloat16 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256 and seq_len > 1
    if bias is None and q.is_cuda and suits_flash:
        # The public varlen_attn wraps this kernel, but in torch 2.11 it does not take grouped heads.
        flash = torch.ops.aten._flash_attention_forward
        band = {"window_size_left": window - 1, "window_size_right": 0} if window < seq_len else {}
        bounds = _offsets(q, mask), _offsets(k, keys), seq_len, keys.seq_len
        return flash(q, k, v, *bounds, 0.0, causal, False, **band)[0]

    allowed = _owners(q, mask)[..., None] == _owners(k, keys)[..., None, :]
    if causal:
        allowed = allowed.tril().triu(1 - window)
    columns = torch.arange(seq_len, device=q.device)
    added = q.new_zeros(()) if bias is None else bias_between(bias, columns, columns)
    return _attend_rows(q, k, v, mask, torch.where(allowed, added, HIDDEN))


def _offsets(heads: Tensor, mask: Mask) -> Tensor:
    if mask.documents is not None:
        return mask.documents
    return torch.arange(0, len(heads) + 1, mask.seq_len, dtype=torch.int32, device=heads.device)


def _owners(heads: Tensor, mask: Mask) -> Tensor:
    """The number of each token's document, [rows, 1, seq_len]."""
    places = torch.arange(len(heads), device=heads.device)
    return torch.bucketize(places, _offsets(heads, mask), right=True).view(-1, 1, mask.seq_len)


def _attend_rows(q: Tensor, k: Tensor, v: Tensor, mask: Mask, added: Tensor | None) -> Tensor:
    if k.shape[1] < q.shape[1] and (q.dtype == torch.float32 or added is not None):
        # The one kernel for these that does not store all the scores takes no grouped heads.
        k, v = (heads.repeat_interleave(q.shape[1] // heads.shape[1], dim=1) for heads in (k, v))
    q, k, v = (heads.unflatten(0, (len(q) // mask.seq_len, -1)).transpose(1, 2) for heads in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, added, is_causal=mask.causal and added is None, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)
