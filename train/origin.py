"""The model that a command starts from, and the settings that it brings with it."""

import sys
from contextlib import suppress
from dataclasses import replace

from ..conf.inherit import inherit, stated
from ..conf.schema import AUTO, Config, DataConfig
from ..model.errors import UserError
from .checkpoint.store import Checkpoint, open_checkpoint
from .data.dataset import make_tokenizer
from .data.tokenizer import Tokenizer
from .pretrained import Pretrained

type Origin = Pretrained | Checkpoint
ALWAYS_THE_USERS = {"pretrained", "dropout"}
ADJUSTABLE = {"max_positions", "rope_theta", "rope_scaling", "sliding_window", "init_std", "family", "label_smoothing"}
# To state any of a key's settings is to replace the run's values of all in its entry.
FIELDS = {"text_field", "prompt_field", "response_field", "messages_field"}
VALIDATION = {"val_path", "val_target_path", "val_split"}
REPLACED_TOGETHER = {
    frozenset(FIELDS): FIELDS | {"target_path"},
    frozenset(VALIDATION): VALIDATION,
    frozenset({"path", "mix"}): {"path", "mix", "config", "split", "target_path"} | VALIDATION,
}


def origin_of_training(config: Config, own: Checkpoint | None) -> tuple[Config, Origin | None]:
    """`own` is the run's newest checkpoint. It stands in for what the run began with, which may be gone by now."""
    if config.checkpoint.step and config.train.init_from is None:
        raise UserError(
            "In training, checkpoint.step chooses among the checkpoints of train.init_from. To take a run itself back "
            "to that step, move the later folders out of its checkpoints/ once."
        )
    began_with = config.model.pretrained, config.train.init_from
    if own and began_with == (own.config.model.pretrained, own.config.train.init_from):
        return _with_model_of(own, config) if any(began_with) else config, own
    if config.train.init_from is not None:
        origin = open_checkpoint("train.init_from", config.train.init_from, config.checkpoint.step)
    elif config.model.pretrained is not None:
        origin = Pretrained(config.model.pretrained)
    else:
        return config, own
    return _with_model_of(origin, config), origin


def origin_of_inference(config: Config) -> tuple[Config, Origin]:
    """For `eval`, `generate` and `export`. A run brings its data settings too."""
    pretrained = config.model.pretrained
    if config.run.dir is not None:
        origin = open_checkpoint("run.dir", config.run.dir, config.checkpoint.step)
        if pretrained not in (None, origin.spec.pretrained):
            raise UserError(f"{origin.label} did not begin with model.pretrained={pretrained}. Give one of the two.")
        config = replace(config, data=_with_data_of(origin, config.data))
    elif pretrained is None:
        raise UserError("Name the model: run.dir=FOLDER, or model.pretrained=HUB_ID_OR_FOLDER.")
    elif config.checkpoint.step:
        raise UserError("checkpoint.step chooses among the checkpoints of a run. Give its run.dir.")
    else:
        origin = Pretrained(pretrained)
    return _with_model_of(origin, config), origin


def _with_data_of(run: Checkpoint, given: DataConfig) -> DataConfig:
    keep = stated("data")
    keep = keep.union(*(group for keys, group in REPLACED_TOGETHER.items() if keys & keep))
    return inherit(given, run.config.data, keep | {"tokenizer", "chat_template"})  # the checkpoint itself holds these


def _with_model_of(origin: Origin, config: Config) -> Config:
    given, keep = config.model, stated("model")
    adjustable = ADJUSTABLE - ({"max_positions"} if origin.spec.positions == "learned" else set())
    for key in sorted(keep - adjustable - ALWAYS_THE_USERS):
        if getattr(given, key) != getattr(origin.spec, key):
            raise UserError(
                f"model.{key}={getattr(given, key)} does not fit the weights of {origin.label}, which have "
                f"{getattr(origin.spec, key)}. Leave it unset, and `model=` too: the shape comes with the weights."
            )
    return replace(config, model=inherit(given, origin.spec, keep | ALWAYS_THE_USERS))


def context_of(config: Config, origin: Origin) -> int:
    """The longest text that the model has been trained on, unless the user has said otherwise."""
    limit = config.model.max_positions
    return limit if limit and limit != origin.spec.max_positions else origin.context


def tokenizer_for(config: Config, origin: Origin | None) -> Tokenizer:
    data, masking = config.data, not config.model.causal
    if origin and (data.tokenizer == AUTO or _has_trained_this_bpe(origin, data)):
        tokenizer = make_tokenizer(data, origin.tokenizer(), masking)
    else:
        tokenizer = make_tokenizer(data, masking=masking)
        _check_fit(tokenizer, data.tokenizer, origin)
    if 0 < config.model.vocab_size < tokenizer.size:
        fix = "Choose" if origin else f"Set model.vocab_size={tokenizer.size}, or choose"
        raise UserError(
            f"data.tokenizer has {tokenizer.size} tokens, but model.vocab_size={config.model.vocab_size}. "
            f"{fix} the model's own tokenizer."
        )
    return tokenizer


def _has_trained_this_bpe(origin: Origin, data: DataConfig) -> bool:
    saved = origin.config.data if isinstance(origin, Checkpoint) else DataConfig()
    return saved.tokenizer == data.tokenizer == "bpe" and saved.bpe_size == data.bpe_size


def _check_fit(tokenizer: Tokenizer, name: str, origin: Origin | None) -> None:
    if isinstance(origin, Checkpoint) and tokenizer.fingerprint != origin.fingerprints["tokenizer"]:
        raise UserError(
            f"data.tokenizer={name} ({tokenizer.size:,} tokens) is not what {origin.label} was trained with "
            f"(data.tokenizer={origin.config.data.tokenizer}, {origin.tokenizer().size:,} tokens). Leave it unset: "
            "weights need their own tokenizer, under train.init_from too. To train from scratch, choose a new run.dir."
        )
    # No error: a pretrained model may have no tokenizer, or be given one with a few more tokens.
    with suppress(UserError):
        if isinstance(origin, Pretrained) and origin.tokenizer().fingerprint != tokenizer.fingerprint:
            print(f"warning: data.tokenizer={name} is not the tokenizer of {origin.label}.", file=sys.stderr)
