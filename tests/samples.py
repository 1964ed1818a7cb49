"""Small models and awkward batches."""

import zlib
from dataclasses import replace

import torch

from shardline.model.batch import NO_TARGET, Batch
from shardline.model.initialise import initialise
from shardline.model.parameters import placed_weights
from shardline.model.spec import ModelSpec
from shardline.model.transformer import Transformer

SEED, ROWS, SEQ_LEN = 7, 8, 64

# Neither the vocabulary, the FFN nor the layers divide evenly among two ranks.
LLAMA = ModelSpec(dim=32, layers=3, heads=4, kv_heads=2, ffn_dim=87, vocab_size=257, init_std=0.1)
TIED = replace(LLAMA, tie_embeddings=True)
GPT2 = replace(TIED, kv_heads=4, norm="layer", positions="learned", max_positions=SEQ_LEN, activation="gelu", bias=True)


def disturb_vectors(weights):
    """Norm weights of one and biases of zero would hide a mistake in how they are applied."""
    for piece, values in weights:
        if len(piece.shape) == 1:
            generator = torch.Generator().manual_seed(zlib.crc32(piece.name.encode()))
            values += piece.in_logical(0.1 * torch.randn(piece.shape, generator=generator)).to(values.device)


def plain_model(spec):
    model = Transformer(spec)
    initialise(placed_weights(model), spec, SEED)
    disturb_vectors(placed_weights(model))
    return model


def batch_of(step, rows=slice(None), documents=True):
    """Rows with 60, 1, 0 and 0 targets come first. Id 256 is a target, and documents start at random places."""
    generator = torch.Generator().manual_seed(step)
    text = (257 * torch.rand(ROWS, SEQ_LEN + 1, generator=generator) ** 3).long()
    text[:, 1] = 256
    starts = torch.rand(ROWS, SEQ_LEN, generator=generator) < 0.05
    targets = text[:, 1:].clone()
    for row, count in enumerate((60, 1, 0, 0)):
        targets[row, count:] = NO_TARGET
    return Batch.of(text[rows, :-1].contiguous(), targets[rows], starts[rows] if documents else None)


def relative_error(actual, expected, floor=0.0):
    actual, expected = torch.as_tensor(actual).double().cpu(), torch.as_tensor(expected).double().cpu()
    return float((actual - expected).norm() / expected.norm().clamp_min(floor))
