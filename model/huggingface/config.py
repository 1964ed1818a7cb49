"""Between a ModelSpec and a config.json."""

from dataclasses import asdict, replace
from typing import Any

from ..errors import UserError, listing
from ..spec import ModelSpec, RopeScaling

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "t5": "T5ForConditionalGeneration",
    "bert": "BertForMaskedLM",
}
WITH_MORE = {"bert": [["BertForPreTraining"]]}  # whose other tensors are not needed
# What a family is, and has no setting for.
TRAITS: dict[str, dict[str, Any]] = {
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norm": True},
    "gpt2": {"norm": "layer", "positions": "learned", "bias": True},
    "t5": {"positions": "relative", "scale_attention": False},
    "bert": {"causal": False, "norm": "layer", "post_norm": True, "positions": "learned", "bias": True}
    | {"embedding_norm": True, "head_transform": True},
}
# Our names and theirs.
SHARED_KEYS = {"vocab_size": "vocab_size", "tie_embeddings": "tie_word_embeddings", "init_std": "initializer_range"}
LLAMA_KEYS = SHARED_KEYS | {
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
}
GPT2_KEYS = SHARED_KEYS | {
    "dim": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
    "ffn_dim": "n_inner",
    "max_positions": "n_positions",
    "norm_eps": "layer_norm_epsilon",
}
T5_KEYS = {
    "vocab_size": "vocab_size",
    "dim": "d_model",
    "layers": "num_decoder_layers",
    "encoder_layers": "num_layers",
    "heads": "num_heads",
    "head_dim": "d_kv",
    "ffn_dim": "d_ff",
    "max_positions": "n_positions",
    "norm_eps": "layer_norm_epsilon",
    "relative_buckets": "relative_attention_num_buckets",
    "relative_distance": "relative_attention_max_distance",
    "decoder_start": "decoder_start_token_id",
}
BERT_KEYS = {ours: theirs for ours, theirs in LLAMA_KEYS.items() if ours not in ("kv_heads", "head_dim")}
BERT_KEYS |= {"norm_eps": "layer_norm_eps", "token_types": "type_vocab_size"}
KEYS = {"gpt2": GPT2_KEYS, "t5": T5_KEYS, "bert": BERT_KEYS}  # the others have Llama's
# The setting that names the activation, and our name for each of its values.
LLAMA_ACTIVATIONS = "hidden_act", {"silu": "swiglu", "swish": "swiglu"}
TANH_GELUS = dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu")
ACTIVATIONS = {
    "gpt2": ("activation_function", TANH_GELUS),
    "t5": ("feed_forward_proj", {"relu": "relu", "gated-gelu": "geglu", "gated-silu": "swiglu"}),
    "bert": ("hidden_act", {"gelu": "exact_gelu", "relu": "relu"} | TANH_GELUS),
}
ROPE_KEYS = {
    "linear": {"factor": "factor"},
    "llama3": {name: name for name in ("factor", "low_freq_factor", "high_freq_factor")}
    | {"original_positions": "original_max_position_embeddings"},
}
# Settings that change the result, and the values of them that we implement.
IMPLEMENTED: dict[str, list[Any]] = {
    "quantization_config": [None],
    "auto_map": [None],
    "position_embedding_type": ["absolute"],
    "is_decoder": [False],
    "rope_type": ["default", *ROPE_KEYS],
    "rope_interleaved": [False],
    "partial_rotary_factor": [None, 1],
    "is_causal": [True],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
    "pruned_heads": [{}, None],
}


def spec_from(written: dict[str, Any]) -> ModelSpec:
    """Dropout is left at 0: it is a choice of the run, not a part of the weights."""
    from transformers import AutoConfig

    _require("model_type", written.get("model_type"), list(ARCHITECTURES))
    family = written["model_type"]
    _require(
        "architectures",
        written.get("architectures") or None,
        [[ARCHITECTURES[family]], None, *WITH_MORE.get(family, ())],
    )
    _require_implemented(written | (written.get("rope_scaling") or {}) | (written.get("rope_parameters") or {}))
    try:
        # transformers fills in each family's defaults, and reads the RoPE settings in both its spellings.
        config = AutoConfig.for_model(**written).to_dict()
    except Exception as error:  # its validators raise classes of their own
        raise UserError(f"transformers does not accept its config: {' '.join(str(error).split())}") from error
    _require_implemented(config | config.get("rope_parameters", {}))

    keys, (key, activations) = KEYS.get(family, LLAMA_KEYS), ACTIVATIONS.get(family, LLAMA_ACTIVATIONS)
    _require(key, config[key], list(activations))
    found = {ours: config[theirs] for ours, theirs in keys.items() if config.get(theirs) is not None}
    found["activation"] = activations[config[key]]
    return ModelSpec(family=family, **TRAITS.get(family, {}) | _particulars(family, config, written) | found)


def _particulars(family: str, config: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    if family == "gpt2":
        return {"ffn_dim": 4 * config["n_embd"]}
    if family == "t5":
        # T5 scales the head if it is tied. transformers 5 saves every T5 as tied, and tells by a key of its own.
        tied = written.get("scale_decoder_outputs", written.get("tie_word_embeddings", True))
        return {"tie_embeddings": tied, "scale_head": tied, "max_positions": 512, "decoder_start": 0}
    return {} if family == "bert" else _attention_of(family, config)


def _attention_of(family: str, config: dict[str, Any]) -> dict[str, Any]:
    bias = family == "llama" and config["mlp_bias"]
    if family in ("llama", "qwen3") and config["attention_bias"] != bias:
        raise UserError(f"attention_bias={config['attention_bias']} with mlp_bias={bias} is not implemented.")

    window = config.get("sliding_window")
    layer_types = sorted(set(config.get("layer_types") or ["sliding_attention" if window else "full_attention"]))
    _require("layer_types", layer_types, [["full_attention"], ["sliding_attention"]])
    if family == "llama":
        _require("sliding_window", window, [None])
    elif family != "mistral" and layer_types == ["full_attention"]:
        window = None

    rope, scaling = config["rope_parameters"], None
    if keys := ROPE_KEYS.get(rope["rope_type"]):
        scaling = RopeScaling(rope["rope_type"], **{ours: rope[theirs] for ours, theirs in keys.items()})
    return {"bias": bias, "sliding_window": window, "rope_theta": float(rope["rope_theta"]), "rope_scaling": scaling}


def _require_implemented(config: dict[str, Any]) -> None:
    for key, values in IMPLEMENTED.items():
        _require(key, config.get(key, values[0]), values)


def _require(key: str, value: Any, implemented: list[Any]) -> None:
    if value not in implemented:
        choices = [choice for choice in implemented if choice not in (None, {})]
        known = f" shardline has: {listing(choices)}." if choices else ""
        raise UserError(f"{key}={value!r:.200} is not implemented.{known}")


def config_of(spec: ModelSpec) -> dict[str, Any]:
    """That of the first family which reads back as `spec`. `spec.max_positions` must be set."""
    misfits = {}
    for family in sorted(ARCHITECTURES, key=lambda family: family != spec.family):
        config = _config_as(family, spec)
        try:
            ours, theirs = _computation(spec), _computation(spec_from(config))
        except UserError:
            continue  # as when Llama's heads do not divide its width
        misfits[family] = [f"model.{key}={value}" for key, value in ours.items() if value != theirs[key]]
        if not misfits[family]:
            return config
    nearest = min(misfits, key=lambda family: len(misfits[family]))
    raise UserError(
        f"No architecture of transformers fits this model. The nearest, {nearest}, has no {listing(misfits[nearest])}."
    )


def _config_as(family: str, spec: ModelSpec) -> dict[str, Any]:
    key, activations = ACTIVATIONS.get(family, LLAMA_ACTIVATIONS)
    nearest = min(activations, key=lambda theirs: activations[theirs] != spec.activation)
    config = {"model_type": family, "architectures": [ARCHITECTURES[family]], key: nearest}
    config |= {theirs: getattr(spec, ours) for ours, theirs in KEYS.get(family, LLAMA_KEYS).items()}
    if family == "gpt2":
        config |= {"bos_token_id": None, "eos_token_id": None}  # GPT-2's own may lie outside the vocabulary
        return config | {"embd_pdrop": spec.dropout, "resid_pdrop": spec.dropout, "attn_pdrop": 0.0}
    if family == "t5":
        return config | {
            "dropout_rate": spec.dropout,
            "tie_word_embeddings": spec.tie_embeddings,
            "is_encoder_decoder": True,
        }
    if family == "bert":
        return config | {"hidden_dropout_prob": spec.dropout, "attention_probs_dropout_prob": 0.0}

    # RoPE as transformers 4 spells it. Version 5 reads that too, and 4 would ignore 5's spelling.
    config |= {"rope_theta": spec.rope_theta, "rope_scaling": None}
    if scaling := spec.rope_scaling:
        values = {theirs: getattr(scaling, ours) for ours, theirs in ROPE_KEYS[scaling.kind].items()}
        config["rope_scaling"] = {"rope_type": scaling.kind, **values}
    if family == "llama":
        return config | {"attention_bias": spec.bias, "mlp_bias": spec.bias}
    if family != "mistral":
        config |= {"use_sliding_window": spec.sliding_window is not None, "max_window_layers": 0}
    return config | {"sliding_window": spec.sliding_window}


def _computation(spec: ModelSpec) -> dict[str, Any]:
    """The settings that the logits depend on."""
    spec = replace(spec, pretrained=None, family=None, dropout=0.0, qkv_bias=spec.qkv_bias and not spec.bias)
    spec = replace(spec, label_smoothing=0.0, init_std=ModelSpec.init_std)
    if spec.positions != "rope":
        spec = replace(spec, rope_theta=ModelSpec.rope_theta, rope_scaling=None)
    elif spec.rope_scaling and spec.rope_scaling.kind == "linear":
        spec = replace(spec, rope_scaling=RopeScaling("linear", spec.rope_scaling.factor))
    return asdict(spec)
