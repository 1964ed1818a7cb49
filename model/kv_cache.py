"""The keys and values of the tokens so far, so that a new token costs one token's work."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Mask, attend
from .relative import bias_between
from .transformer import Transformer


class KVCache:
    """Takes a row from its start, then one token at a time. Either may be followed by padding."""

    def __init__(self, capacity: int, window: int | None) -> None:
        self.capacity = capacity
        self.window = window or capacity
        self.length = 0  # the caller counts, since only it knows what was padding

    @contextmanager
    def serving(self, stages: Iterable[Transformer]) -> Iterator[None]:
        """A source does not change, so it is encoded once, and each block makes its keys and values once."""
        with ExitStack() as restore:

            def swap(module: nn.Module, name: str, function: Callable[..., Tensor]) -> None:
                restore.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, function)

            for stage in stages:
                swap(stage, "encode", _once(stage.encode))
                for block in list(stage.blocks.values())[stage.encoder_blocks :]:
                    swap(block.get_submodule("attention"), "attend", partial(self._attend, []))
                    if stage.spec.encoder_layers:
                        across = block.get_submodule("cross.kv")
                        swap(across, "forward", _once(across.forward))
            yield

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
        bias = None
        if mask.bias is not None:
            columns = torch.arange(seen.start, seen.stop, device=q.device)
            bias = bias_between(mask.bias, columns[-1:], columns).reshape(*grouped.shape[:3], -1)
        out = F.scaled_dot_product_attention(grouped, keys[:, :, seen], values[:, :, seen], bias)
        return out.flatten(1, 2).expand_as(q)


def _once(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    results: list[Tensor] = []

    def first_result(*arguments: object) -> Tensor:
        if not results:
            results.append(function(*arguments))
        return results[0]

    return first_result
