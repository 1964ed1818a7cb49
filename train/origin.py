"""The model that a command starts from, and the settings that it brings with it."""

from dataclasses import replace

from ..conf.inherit import inherit, stated
from ..conf.schema import AUTO, Config
from ..model.errors import UserError
from ..model.stored import StoredTensors
from .checkpoint.store import WEIGHTS, Checkpoint, open_checkpoint
from .data.dataset import make_tokenizer
from .data.tokenizer import Tokenizer
from .pretrained import Pretrained
from .team import Team

Origin = Pretrained | Checkpoint
# What may be set anew for given weights.
ADJUSTABLE = {"max_positions", "rope_theta", "rope_scaling", "sliding_window", "dropout", "init_std"}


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
    if config.run.dir is not None:
        origin = open_checkpoint("run.dir", config.run.dir, config.checkpoint.step)
        keep = stated("data", config.data) | {"tokenizer", "chat_template"}  # the checkpoint has these themselves
        for together in (
            {"text_field", "prompt_field", "response_field", "messages_field"},
            {"val_path", "val_split"},
        ):
            keep |= together if keep & together else set()
        if keep & {"path", "mix"}:
            keep |= {"path", "mix", "config", "split", "val_path", "val_split"}
        config = replace(config, data=inherit(config.data, origin.config.data, keep))
    elif config.model.pretrained is not None:
        origin = Pretrained(config.model.pretrained)
    else:
        raise UserError("Name the model: run.dir=FOLDER, or model.pretrained=HUB_ID_OR_FOLDER.")
    return _with_model_of(origin, config), origin


def _with_model_of(origin: Origin, config: Config) -> Config:
    given = config.model
    derived = {"kv_heads": given.heads, "head_dim": given.dim // given.heads, "family": None}
    keep = {key for key in stated("model", given) if key not in derived or getattr(given, key) != derived[key]}
    fixed = keep - ADJUSTABLE - {"pretrained", "family"}
    if origin.spec.positions == "learned":
        fixed |= keep & {"max_positions"}
    for key in sorted(fixed):
        if getattr(given, key) != getattr(origin.spec, key):
            raise UserError(
                f"model.{key}={getattr(given, key)} does not fit the weights of {origin.label}, which have "
                f"{getattr(origin.spec, key)}. Leave it unset, and `model=` too: the shape comes with the weights."
            )
    return replace(config, model=inherit(given, origin.spec, keep | {"pretrained", "dropout"}))


def tokenizer_for(config: Config, origin: Origin | None) -> Tokenizer:
    data, saved = config.data, origin.config.data if isinstance(origin, Checkpoint) else None
    trained_before = saved and (saved.tokenizer, data.tokenizer, saved.bpe_size) == ("bpe", "bpe", data.bpe_size)
    tokenizer = make_tokenizer(
        data, origin.tokenizer() if origin and (data.tokenizer == AUTO or trained_before) else None
    )
    if isinstance(origin, Checkpoint) and tokenizer.fingerprint != origin.fingerprints["tokenizer"]:
        raise UserError(
            f"data.tokenizer={data.tokenizer} ({tokenizer.size:,} tokens) is not what {origin.label} was trained with "
            f"(data.tokenizer={origin.config.data.tokenizer}, {origin.tokenizer().size:,} tokens). Leave it unset: "
            "weights need their own tokenizer, under train.init_from too. To train from scratch, choose a new run.dir."
        )
    if 0 < config.model.vocab_size < tokenizer.size:
        fix = "Choose" if origin else f"Set model.vocab_size={tokenizer.size}, or choose"
        raise UserError(
            f"data.tokenizer has {tokenizer.size} tokens, but model.vocab_size={config.model.vocab_size}. "
            f"{fix} the model's own tokenizer."
        )
    return tokenizer


def context_of(config: Config, origin: Origin) -> int:
    """The longest text that the model has been trained on, as far as is known."""
    return origin.context if isinstance(origin, Checkpoint) else config.model.max_positions or origin.context


def checked_weights(origin: Origin, team: Team) -> StoredTensors:
    if isinstance(origin, Checkpoint):
        origin.verify(team, WEIGHTS)
    return team.one_per_machine_first(origin.weights)
