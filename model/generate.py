"""Sampling a continuation, one token at a time."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .batch import Batch
from .errors import UserError
from .kv_cache import KVCache
from .sampling import Sampling
from .transformer import Transformer


@dataclass(frozen=True)
class Decoder:
    """A model as generation sees it, whole or spread over ranks."""

    stages: Iterable[Transformer]
    logits: Callable[[Batch, int], Tensor]  # for one token of a one-row batch
    window: int | None
    multiple: int = 1  # of tokens, that a batch must have

    @classmethod
    def of(cls, model: Transformer) -> "Decoder":
        return cls([model.eval()], partial(_logits, model), model.spec.sliding_window)


@torch.inference_mode()
def _logits(model: Transformer, batch: Batch, token: int) -> Tensor:
    assert model.head
    return model.head.logits(model.features(batch.to(model.head.weight.device))[0][token, None])[0]


def generate(
    decoder: Decoder, prompt: list[int], sampling: Sampling, context: int, vocab_size: int, source: Tensor | None = None
) -> Generator[int, None, None]:
    """Tokens below `vocab_size`. Whenever the text outgrows `context`, its older half is forgotten.

    `source` is an encoder's input: its tokens, or their features.
    """
    generator, tokens = torch.Generator().manual_seed(sampling.seed), list(prompt)
    cache = KVCache(min(context, len(prompt) + sampling.max_new_tokens) + decoder.multiple, decoder.window)
    encoded = None
    if source is not None:
        padding = source.new_zeros(-len(source) % decoder.multiple, *source.shape[1:])
        encoded = Batch.padded(torch.cat([source, padding])[None], torch.tensor([len(source)]))
    with cache.serving(decoder.stages):
        for _ in range(sampling.max_new_tokens):
            if len(tokens) > context:
                tokens, cache.length = tokens[-max(context // 2, 1) :], 0
            new = tokens[cache.length :]
            row = torch.tensor([new + [0] * (-len(new) % decoder.multiple)])
            batch = Batch.of(row) if encoded is None else Batch.padded(row, torch.tensor([len(row[0])]))
            batch = batch._replace(source=encoded, positions=(batch.positions + cache.length).clamp_max(context - 1))
            logits = decoder.logits(batch, len(new) - 1)
            cache.length = len(tokens)
            tokens.append(draw(logits[:vocab_size], sampling, generator))
            yield tokens[-1]


def draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if not logits.max().isfinite():
        raise UserError("The model's logits are not finite: its weights are broken.")
    if sampling.temperature == 0:
        return int(logits.argmax())
    logits, ids = logits.cpu().double(), torch.arange(len(logits))
    if sampling.top_k or sampling.top_p < 1:
        logits, ids = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    reach = ((logits - logits.max()) / sampling.temperature).softmax(0).cumsum(0)
    # The fewest likeliest tokens that together reach top_p.
    reach = reach[: int(torch.searchsorted(reach, sampling.top_p)) + 1]
    return int(ids[torch.searchsorted(reach, reach[-1] * torch.rand((), generator=generator, dtype=reach.dtype))])
