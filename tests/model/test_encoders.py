"""The 2017 model against torch's own, and what any model with an encoder must do."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from shardline.model.batch import Batch
from shardline.model.generate import Decoder, generate
from shardline.model.initialise import initialise
from shardline.model.parameters import placed_weights
from shardline.model.sampling import Sampling
from shardline.model.transformer import Transformer

from ..commands import compose
from ..samples import BERT, ORIGINAL, SPEECH, T5, batch_for, plain_model, relative_error


@torch.no_grad()
def torchs_version(spec, ours):
    """The paper has no norm after the last block, which has just applied one."""
    model = nn.Transformer(spec.dim, spec.heads, spec.encoder_layers, spec.layers, spec.ffn_dim, 0.0, batch_first=True)
    model.encoder.norm = model.decoder.norm = None
    for number, layer in enumerate([*model.encoder.layers, *model.decoder.layers]):
        names = {"self_attn.out_proj": "attention.out", "linear1": "ffn.up", "linear2": "ffn.down"}
        names |= {"norm1": "attention_norm", "norm2": "ffn_norm"}
        if number >= spec.encoder_layers:
            names |= {"multihead_attn.out_proj": "cross.out", "norm2": "cross_norm", "norm3": "ffn_norm"}
        state = {}
        for kind in ("weight", "bias"):
            state |= {f"{theirs}.{kind}": ours[f"blocks.{number}.{name}.{kind}"] for theirs, name in names.items()}
            for theirs, name in [("self_attn", "attention"), ("multihead_attn", "cross")][: 1 + ("norm3" in names)]:
                state[f"{theirs}.in_proj_{kind}"] = torch.cat(
                    [ours[f"blocks.{number}.{name}.{x}.{kind}"] for x in "qkv"]
                )
        layer.load_state_dict(state)
    return model


def sinusoids(length, dim):
    table = [
        [math.sin, math.cos][i % 2](place / 10_000 ** (i // 2 * 2 / dim)) for place in range(length) for i in range(dim)
    ]
    return torch.tensor(table).view(length, dim)


@pytest.mark.parametrize("features", [0, 80])
def test_the_base_model_gives_the_logits_of_torch(features):
    spec = compose("model=transformer_base", "model.vocab_size=26", f"model.features={features}").model
    assert (spec.encoder_layers, spec.layers, spec.dropout, spec.label_smoothing) == (6, 6, 0.1, 0.1)
    torch.manual_seed(0)
    model = plain_model(spec).eval()
    weights = {piece.name: values for piece, values in placed_weights(model)}
    source, labels = torch.randn(16, 100, 80) if features else torch.randint(26, (16, 100)), torch.randint(26, (16, 50))
    source_lengths, lengths = torch.randint(1, 101, (16,)), torch.randint(1, 51, (16,))
    source_lengths[0], lengths[1] = 100, 50
    with torch.no_grad():
        logits = model.logits(Batch.padded(labels, lengths)._replace(source=Batch.padded(source, source_lengths)))
        assert logits.shape == (16, 50, 26)

        table = weights["embedding.weight"]
        read = (
            source @ weights["front_end.weight"].T + weights["front_end.bias"] if features else table[source] * 512**0.5
        )
        source_padding, padding = torch.arange(100) >= source_lengths[:, None], torch.arange(50) >= lengths[:, None]
        hidden = torchs_version(spec, weights)(
            read + sinusoids(100, 512),
            table[labels] * 512**0.5 + sinusoids(50, 512),
            tgt_mask=torch.ones(50, 50, dtype=torch.bool).triu(1),
            src_key_padding_mask=source_padding,
            memory_key_padding_mask=source_padding,
        )
    assert (logits - hidden @ table.T)[~padding].abs().max() < 1e-4
    assert logits.isfinite().all()


@pytest.mark.parametrize("spec", [ORIGINAL, SPEECH, T5, BERT], ids=["original", "speech", "t5", "bert"])
def test_packed_documents_give_the_logits_of_each_alone(spec, device_type):
    model, batch = (
        plain_model(spec).to(device_type).requires_grad_(False),
        batch_for(spec, 0).to(torch.device(device_type)),
    )
    sides = [side.tokens.flatten(0, 1).split(side.documents.diff().tolist()) for side in (batch, batch.source or batch)]
    together = model.logits(batch).flatten(0, 1).split(batch.documents.diff().tolist())
    real = [each for each in zip(*sides, together, strict=True) if len(each[0]) and len(each[1])]
    assert len(real) > 2 * len(batch.tokens)
    for tokens, source, logits in real:
        alone = Batch.of(tokens[None])._replace(source=batch.source and Batch.of(source[None]))
        assert relative_error(logits, model.logits(alone)[0]) < 1e-5


@pytest.mark.parametrize("spec", [ORIGINAL, SPEECH, T5, replace(T5, positions="rope", kv_heads=1)])
def test_generation_encodes_once_and_gives_the_uncached_tokens(spec):
    model, source = plain_model(replace(spec, init_std=0.5)), batch_for(spec, 0).source.tokens[0, :30]
    calls = []
    for module in (model.blocks["0"], model.blocks["2"].cross.kv):
        inner = module.ffn.up if module is model.blocks["0"] else module
        project = inner.project
        inner.project = lambda *arguments, project=project: calls.append(1) or project(*arguments)
    tokens = list(generate(Decoder.of(model), [5], Sampling(max_new_tokens=40, temperature=0), 64, 257, source))
    assert len(calls) == 2
    with torch.no_grad():
        logits = model.logits(Batch.of(torch.tensor([[5, *tokens[:-1]]]))._replace(source=Batch.of(source[None])))
    assert logits[0].argmax(1).tolist() == tokens


@pytest.mark.parametrize("spec", [ORIGINAL, SPEECH, T5, BERT, replace(T5, qk_norm=True, qkv_bias=True)])
def test_parameters_are_counted(spec):
    assert sum(parameter.numel() for parameter in Transformer(spec).parameters()) == spec.parameter_count


def test_a_scaled_head_starts_with_the_logits_of_an_unscaled_one():
    logits = []
    for scale_head in (True, False):
        model = Transformer(replace(T5, scale_head=scale_head))
        initialise(placed_weights(model), model.spec, seed=0)
        logits.append(model.logits(batch_for(T5, 0)).detach())
    assert relative_error(*logits) < 1e-5
