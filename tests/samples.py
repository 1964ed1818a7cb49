"""Small models and awkward batches."""

import zlib
from dataclasses import replace

import torch

from shardline.model.batch import NO_TARGET, Batch
from shardline.model.initialise import initialise
from shardline.model.parameters import placed_weights
from shardline.model.spec import ModelSpec
from shardline.model.transformer import Transformer

SEED, ROWS, SEQ_LEN, SOURCE_LEN = 7, 8, 64, 48

# Neither the vocabulary, the FFN nor the layers divide evenly among two ranks.
LLAMA = ModelSpec(dim=32, layers=3, heads=4, kv_heads=2, ffn_dim=87, vocab_size=257, init_std=0.1)
TIED = replace(LLAMA, tie_embeddings=True)
GPT2 = replace(TIED, kv_heads=4, norm="layer", positions="learned", max_positions=SEQ_LEN, activation="gelu", bias=True)
ORIGINAL = replace(
    GPT2,
    encoder_layers=2,
    layers=2,
    positions="sinusoidal",
    activation="relu",
    post_norm=True,
    scale_embeddings=True,
    label_smoothing=0.1,
)
SPEECH = replace(ORIGINAL, features=10, tie_embeddings=False)
T5 = replace(
    TIED,
    encoder_layers=2,
    layers=2,
    heads=3,
    kv_heads=3,
    head_dim=8,
    positions="relative",
    relative_buckets=8,
    relative_distance=20,
    activation="geglu",
    scale_attention=False,
    scale_head=True,
)
BERT = replace(
    GPT2, causal=False, post_norm=True, activation="exact_gelu", token_types=2, embedding_norm=True, head_transform=True
)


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


def batch_for(spec, step, rows=slice(None), documents=True):
    """With an encoder, a row has up to three pairs. On either side, padding may be missing or fill the whole row."""
    batch = batch_of(step, rows, documents)
    if not spec.causal:
        targets = batch.targets.clone()
        targets[:, 1::2] = NO_TARGET
        return batch._replace(targets=targets, scored=torch.arange(0, targets.numel(), 2).flip(0))
    if not spec.encoder_layers:
        return batch
    generator = torch.Generator().manual_seed(step)
    source = torch.randn(ROWS, SOURCE_LEN, spec.features or 1, generator=generator)
    source = source if spec.features else (50 * source[..., 0].abs()).long()
    lengths = torch.stack(
        [torch.randint(1, size // 3, (ROWS, 3), generator=generator) for size in (SEQ_LEN, SOURCE_LEN)]
    )
    lengths[:, 2], lengths[:, 5, 1:] = 0, 0
    lengths[0, 5, 0], lengths[1, 6, 0] = SEQ_LEN, SOURCE_LEN - lengths[1, 6, 1:].sum()
    targets = batch.targets.where(torch.arange(SEQ_LEN) < lengths[0, rows].sum(1, keepdim=True), NO_TARGET)
    return Batch.padded(batch.tokens, lengths[0, rows], targets)._replace(
        source=Batch.padded(source[rows], lengths[1, rows])
    )


def relative_error(actual, expected, floor=0.0):
    actual, expected = torch.as_tensor(actual).double().cpu(), torch.as_tensor(expected).double().cpu()
    return float((actual - expected).norm() / expected.norm().clamp_min(floor))
