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
        layers = [module for stage in stages for module in stage.modules() if isinstance(module, Attention)]
        for layer in layers:
            layer.attend = partial(self._attend, [])
        try:
            yield
        finally:
            for layer in layers:
                layer.attend = attend

    def _attend(self, kept: list[Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        if not kept:
            kept += k.new_empty(2, self.capacity, *k.shape[1:])
        (keys, values), start = kept, self.length
        keys[start : start + len(k)], values[start : start + len(v)] = k, v
        if not start:
            return attend(q, k, v, mask)
        # Queries that share a key head count as more queries of that head. Padding sees what the real token does.
        seen = slice(max(start + 1 - self.window, 0), start + 1)
        keys, values = (each[seen].transpose(0, 1).expand(len(q), -1, -1, -1) for each in kept)
        return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), keys, values).flatten(1, 2)
