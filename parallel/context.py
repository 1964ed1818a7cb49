"""Context parallelism: a rank holds a share of a microbatch's tokens, and trades it for a share of the heads to attend.

Attention then sees whole rows, so every mask and kernel works as on one device, and ranks have equal work wherever
the documents end. This is the scheme of DeepSpeed-Ulysses.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ..model.attention import Mask, attend
from ..model.layers import Attention
from ..model.transformer import Transformer, all_tokens
from .collectives import exchange
from .layout import context_heads


def shard_context(stage: Transformer, group: ProcessGroup) -> None:
    if group.size() == 1:
        return
    stage.own_tokens = lambda rows: all_tokens(rows).chunk(group.size())[group.rank()]
    for module in stage.modules():
        if isinstance(module, Attention):
            heads = module.out.weight.shape[1] // module.head_dim  # this tensor-parallel rank's
            shares = context_heads(heads, heads // module.queries_per_key, group.size())
            module.attend = partial(_attend_to_all_tokens, group, *shares)


@contextmanager
def whole_context(stages: Iterable[Transformer]) -> Iterator[None]:
    """Every rank works on all tokens, as a KV cache needs. The cache itself replaces the attention."""
    before = {stage: stage.own_tokens for stage in stages}
    for stage in before:
        stage.own_tokens = all_tokens
    try:
        yield
    finally:
        for stage, own_tokens in before.items():
            stage.own_tokens = own_tokens


def _attend_to_all_tokens(
    group: ProcessGroup, queries: int, keys: int, q: Tensor, k: Tensor, v: Tensor, mask: Mask
) -> Tensor:
    """Each rank attends with so many heads of `queries` and of `keys`."""
    ranks, heads = group.size(), q.shape[1]
    copies = heads * keys // (queries * k.shape[1])
    if copies > 1:
        k, v = k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)

    def by_rank(tensor: Tensor, share: int) -> Tensor:
        """[ranks, tokens, share, head_dim]. Heads of zeros fill up the last ranks."""
        padded = F.pad(tensor, (0, 0, 0, ranks * share - tensor.shape[1])) if heads % ranks else tensor
        return padded.unflatten(1, (ranks, share)).transpose(0, 1)

    arrived = exchange(torch.cat([by_rank(q, queries), by_rank(k, keys), by_rank(v, keys)], dim=2), group)
    q, k, v = arrived.flatten(0, 1).split([queries, keys, keys], dim=1)
    out = exchange(attend(q, k, v, mask).unflatten(0, (ranks, -1)), group)
    return out.transpose(0, 1).flatten(1, 2)[:, :heads]
