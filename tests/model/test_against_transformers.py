"""The plain model is the reference for every layout, and transformers is the reference for it."""

import pytest
import torch
import transformers

from shardline.model.batch import Batch
from shardline.model.parameters import placed_weights
from shardline.model.spec import ModelSpec, RopeScaling
from shardline.model.transformer import Transformer

LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "ffn": "mlp",
    "out": "o_proj",
    "norm": "model.norm",
    "head": "lm_head",
} | {name: f"{name}_proj" for name in ("q", "k", "v", "gate", "up", "down")}
GPT2_NAMES = {
    "embedding": "wte",
    "positions": "wpe",
    "blocks": "h",
    "attention_norm": "ln_1",
    "ffn_norm": "ln_2",
    "attention": "attn",
    "ffn": "mlp",
    "up": "c_fc",
    "norm": "ln_f",
    **dict.fromkeys(("out", "down"), "c_proj"),
    **dict.fromkeys("qkv", "c_attn"),
}


def renamed(name, names):
    return ".".join(names.get(part, part) for part in name.split("."))


@torch.no_grad()
def largest_difference(spec, theirs, weight_of):
    torch.manual_seed(0)
    for parameter in theirs.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    ours = Transformer(spec)
    for piece, values in placed_weights(ours):
        values.copy_(weight_of(piece.name))
    assert spec.parameter_count == theirs.num_parameters()
    tokens = torch.randint(spec.vocab_size, (2, 200))
    return (ours.logits(Batch.of(tokens)) - theirs.eval()(tokens).logits).abs().max()


@pytest.mark.parametrize(
    "kv_heads, head_dim, tied, scaled", [(4, 16, False, False), (2, 16, True, True), (1, 32, False, True)]
)
def test_llama(kv_heads, head_dim, tied, scaled):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    config = transformers.LlamaConfig(
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        intermediate_size=96,
        vocab_size=101,
        rms_norm_eps=1e-5,
        tie_word_embeddings=tied,
        rope_parameters={
            "rope_theta": 5000.0,
            "rope_type": "llama3" if scaled else "default",
            **(scaling if scaled else {}),
        },
    )
    theirs = transformers.LlamaForCausalLM(config)
    spec = ModelSpec(
        dim=64,
        layers=2,
        heads=4,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn_dim=96,
        vocab_size=101,
        tie_embeddings=tied,
        rope_theta=5000.0,
        rope_scaling=RopeScaling(original_positions=64) if scaled else None,
    )
    assert largest_difference(spec, theirs, lambda name: theirs.get_parameter(renamed(name, LLAMA_NAMES))) < 1e-4


def test_gpt2():
    theirs = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=101, n_positions=200)
    )

    def weight_of(name):
        weight = theirs.transformer.get_parameter(renamed(name, GPT2_NAMES))
        weight = weight.t() if name.startswith("blocks") else weight  # GPT-2 stores [inputs, outputs]
        part = name.split(".")[-2]
        return weight.chunk(3)["qkv".index(part)] if part in ("q", "k", "v") else weight

    variant = {"norm": "layer", "positions": "learned", "activation": "gelu", "bias": True, "tie_embeddings": True}
    spec = ModelSpec(dim=64, layers=2, heads=4, ffn_dim=256, vocab_size=101, max_positions=200, **variant)
    assert largest_difference(spec, theirs, weight_of) < 1e-4
