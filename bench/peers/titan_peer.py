"""What the drivers of both torchtitan releases share."""

from typing import Any

from torch import Tensor

from ..job import Job
from .loop import Peer, microbatches


class TitanPeer(Peer):
    """A trainer tells its loss only to its logger, so a subclass makes that add to `losses`."""

    def __init__(self, job: Job, trainer: Any) -> None:
        self.job = job
        self.trainer = trainer
        self.losses: list[float] = []
        trainer.metrics_processor.should_log = lambda step: True

    def train_on(self, batches: list[tuple[Tensor, Tensor]]) -> None:
        raise NotImplementedError

    def step(self, rows: Tensor) -> float:
        self.train_on(microbatches(self.job, rows))
        return self.losses[-1]

    def close(self) -> None:
        self.trainer.close()
