"""Sampling a continuation, one token at a time."""

from collections.abc import Iterator

import torch

from .batch import Batch
from .transformer import Transformer


@torch.no_grad()
def generate(
    model: Transformer, prompt: list[int], *, context: int, vocab_size: int, temperature: float, seed: int
) -> Iterator[int]:
    """Endless tokens below `vocab_size`, each given the last `context` before it. Temperature 0 is greedy."""
    assert model.head
    device = model.head.weight.device
    generator = torch.Generator().manual_seed(seed)
    tokens = list(prompt)
    while True:
        features = model.features(Batch.of(torch.tensor([tokens[-context:]], device=device)))
        logits = model.head.logits(features[-1])[:vocab_size].cpu().double()
        if temperature == 0:
            tokens.append(int(logits.argmax()))
        else:
            tokens.append(int(torch.multinomial((logits / temperature).softmax(0), 1, generator=generator)))
        yield tokens[-1]
