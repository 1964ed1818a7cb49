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
}
# What a family is, and has no setting for.
TRAITS: dict[str, dict[str, Any]] = {
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norm": True},
    "gpt2": {"norm": "layer", "positions": "learned", "activation": "gelu", "bias": True},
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
ROPE_KEYS = {
    "linear": {"factor": "factor"},
    "llama3": {name: name for name in ("factor", "low_freq_factor", "high_freq_factor")}
    | {"original_positions": "original_max_position_embeddings"},
}
# Settings that change the result, and the values of them that we implement.
IMPLEMENTED: dict[str, list[Any]] = {
    "quantization_config": [None],
    "auto_map": [None],
    "hidden_act": ["silu", "swish"],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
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
    _require("architectures", written.get("architectures") or None, [[ARCHITECTURES[family]], None])
    _require_implemented(written | (written.get("rope_scaling") or {}) | (written.get("rope_parameters") or {}))
    try:
        # transformers fills in each family's defaults, and reads the RoPE settings in both its spellings.
        config = AutoConfig.for_model(**written).to_dict()
    except Exception as error:  # its validators raise classes of their own
        raise UserError(f"transformers does not accept its config: {' '.join(str(error).split())}") from error
    _require_implemented(config | config.get("rope_parameters", {}))

    keys = GPT2_KEYS if family == "gpt2" else LLAMA_KEYS
    found = {ours: config[theirs] for ours, theirs in keys.items() if config.get(theirs) is not None}
    rest = {"ffn_dim": 4 * found["dim"]} if family == "gpt2" else _attention_of(family, config)
    return ModelSpec(family=family, **TRAITS.get(family, {}) | rest | found)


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
    keys = GPT2_KEYS if family == "gpt2" else LLAMA_KEYS
    config = {"model_type": family, "architectures": [ARCHITECTURES[family]]}
    config |= {theirs: getattr(spec, ours) for ours, theirs in keys.items()}
    if family == "gpt2":
        dropout = {"embd_pdrop": spec.dropout, "resid_pdrop": spec.dropout, "attn_pdrop": 0.0}
        return config | dropout | {"activation_function": "gelu_new"}

    # RoPE as transformers 4 spells it. Version 5 reads that too, and 4 would ignore 5's spelling.
    config |= {"hidden_act": "silu", "rope_theta": spec.rope_theta, "rope_scaling": None}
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
    if spec.positions != "rope":
        spec = replace(spec, rope_theta=ModelSpec.rope_theta, rope_scaling=None)
    elif spec.rope_scaling and spec.rope_scaling.kind == "linear":
        spec = replace(spec, rope_scaling=RopeScaling("linear", spec.rope_scaling.factor))
    return asdict(spec)
