"""Generation from a model that stays spread over its ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..model.batch import Batch
from ..model.generate import Decoder
from .context import whole_context
from .model import ParallelModel
from .vocabulary import FusedHead


@contextmanager
def decoding(model: ParallelModel) -> Iterator[Decoder]:
    """Every rank takes part and gets the same logits, so that all draw the same tokens."""
    stages = model.pipeline.stages.values()
    with model.pipeline.inference(), whole_context(stages):
        yield Decoder(stages, partial(_logits, model), model.spec.sliding_window, model.mesh.tp.size())


def _logits(model: ParallelModel, batch: Batch, token: int) -> Tensor:
    mesh, vocab_size = model.mesh, model.spec.vocab_size
    heads = [stage.head for stage in model.pipeline.stages.values() if isinstance(stage.head, FusedHead)]
    for head in heads:
        # In place of the loss, because FSDP gathers the head's weight only around its `forward`.
        head.forward = lambda hidden, targets, scored=None, head=head: head.whole_logits(hidden, token)
    try:
        logits = model.pipeline.forward(batch.to(mesh.device))
    finally:
        for head in heads:
            del head.forward
    logits = torch.empty(vocab_size, device=mesh.device) if logits is None else logits[:vocab_size].float()
    dist.broadcast(logits, src=mesh.size - 1)
    return logits
