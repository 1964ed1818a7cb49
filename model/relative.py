"""T5's positions: each head adds to a score a bias that depends on how far the key lies from the query."""

import math

import torch
from torch import Tensor, nn

from .spec import ModelSpec


class RelativeBias(nn.Module):
    """One table serves all the blocks of a stack. Near distances have a row each, and far ones share rows."""

    def __init__(self, spec: ModelSpec, causal: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(spec.relative_buckets, spec.heads))
        self.reach, self.causal = spec.relative_distance, causal

    def forward(self) -> Tensor:
        """[heads, 2 * reach + 1]: for keys from `reach` before the query to as many after it."""
        offsets = torch.arange(-self.reach, self.reach + 1, device=self.weight.device)
        buckets = len(self.weight) // (1 if self.causal else 2)
        distances, exact = (-offsets).clamp_min(0) if self.causal else offsets.abs(), buckets // 2
        spread = (distances.clamp_min(exact).float() / exact).log() / math.log(self.reach / exact) * (buckets - exact)
        rows = torch.where(distances < exact, distances, (exact + spread.long()).clamp_max(buckets - 1))
        return self.weight.T[:, rows if self.causal else rows + buckets * (offsets > 0)]


def bias_between(by_offset: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """[heads, queries, keys], for those columns of a row."""
    reach = by_offset.shape[1] // 2
    return by_offset[:, (keys - queries[:, None]).clamp(-reach, reach) + reach]
