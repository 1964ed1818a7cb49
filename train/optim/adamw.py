"""Fused AdamW on a rank's shards."""

import torch
from torch.optim.adamw import adamw

from ...conf.schema import OptimConfig
from ...parallel.shards import Shard


class AdamW:
    def __init__(self, shards: list[Shard], config: OptimConfig, lr_factor: float = 1.0) -> None:
        """`lr_factor` leaves the decay per step as it is."""
        self.config = config
        self.lr_factor = lr_factor
        shards = [shard for shard in shards if shard.weight.numel()]
        self.state = {
            kind: {shard: torch.zeros_like(shard.weight) for shard in shards} for kind in ("exp_avg", "exp_avg_sq")
        }
        # Matrices decay. Norm weights and biases do not.
        self.groups = [
            (members, weight_decay)
            for ndim, weight_decay in ((2, config.weight_decay), (1, 0.0))
            if (members := [shard for shard in shards if shard.weight.ndim == ndim])
        ]

    def step(self, lr: float, gradient_scale: float, updates: int) -> None:
        for shards, weight_decay in self.groups:
            device = shards[0].weight.device
            adamw(
                [shard.weight for shard in shards],
                [shard.gradient for shard in shards],
                [self.state["exp_avg"][shard] for shard in shards],
                [self.state["exp_avg_sq"][shard] for shard in shards],
                max_exp_avg_sqs=[],
                state_steps=list(torch.full((len(shards),), float(updates), device=device)),
                # The kernel divides by this as it reads, which saves a pass over the gradients.
                grad_scale=torch.full((), 1 / gradient_scale, device=device),
                fused=True,
                lr=lr * self.lr_factor,
                beta1=self.config.beta1,
                beta2=self.config.beta2,
                eps=self.config.eps,
                weight_decay=weight_decay / self.lr_factor,
                amsgrad=False,
                maximize=False,
            )
