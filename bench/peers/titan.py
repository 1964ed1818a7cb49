"""Drives the `Trainer` of either torchtitan release, on ready tokens instead of its tokenising loader."""

from typing import Any

from torch import Tensor

from ..job import Job
from .loop import Peer, microbatches


class TitanPeer(Peer):
    def __init__(self, job: Job, trainer: Any) -> None:
        self.job = job
        self.trainer = trainer
        losses = self.losses = []
        trainer.metrics_processor.should_log = lambda step: True
        trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.append(loss)

    def step(self, rows: Tensor) -> float:
        self.trainer.step += 1
        self.trainer.train_step(({"input": tokens}, targets) for tokens, targets in microbatches(self.job, rows))
        return self.losses[-1]

    def close(self) -> None:
        self.trainer.close()
