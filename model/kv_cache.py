"""The keys and values of the tokens so far, so that a new token costs one token's work."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from .attention import Mask, attend
from .layers import Attention
from .transformer import Transformer


class KVCache:
    """Takes a row from its start, then one token at a time. Either may be followed by padding."""

    def __init__(self, capacity: int, window: int | None) -> None:
        self.capacity = capacity
        self.window = window or capacity
        self.length = 0  # the caller counts, since only it knows what was padding

    @contextmanager
    def serving(self, stages: Iterable[Transformer]) -> Iterator[None]:
        before = {layer: layer.attend for stage in stages for layer in stage.modules() if isinstance(layer, Attention)}
        for layer in before:
            layer.attend = partial(self._attend, [])
        try:
            yield
        finally:
            for layer, function in before.items():
                layer.attend = function

    def _attend(self, kept: list[Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        if not kept:
            kept += k.new_empty(2, 1, k.shape[1], self.capacity, k.shape[2])
        (keys, values), position = kept, self.length
        if not position:
            keys[:, :, : len(k)], values[:, :, : len(v)] = k.transpose(0, 1), v.transpose(0, 1)
            return attend(q, k, v, mask)
        keys[0, :, position], values[0, :, position] = k[0], v[0]
        seen = slice(max(position + 1 - self.window, 0), position + 1)
        # Queries that share a key head count as more queries of that head. Padding gets the real token's result.
        grouped = q[0].view(1, k.shape[1], -1, k.shape[2])
        out = F.scaled_dot_product_attention(grouped, keys[:, :, seen], values[:, :, seen])
        return out.flatten(1, 2).expand_as(q)
