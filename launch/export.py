"""`shardline export`: a Hugging Face folder, from a checkpoint of any layout or a pretrained model."""

from dataclasses import replace
from pathlib import Path

from ..conf.inherit import stated
from ..conf.schema import Config
from ..model.errors import UserError
from ..parallel.precision import COMPUTE_DTYPES
from ..train.checkpoint.store import Checkpoint
from ..train.export import export, frame_and_pad, require_nothing_to_lose
from ..train.origin import context_of, origin_of_inference, tokenizer_for
from ..train.team import Team


def run(given: Config) -> None:
    if not given.export.dir:
        raise UserError("Name the folder to write: export.dir=FOLDER.")
    folder = Path(given.export.dir).expanduser()
    config, origin = origin_of_inference(given)
    require_nothing_to_lose(folder, origin.identity)
    spec = replace(config.model, max_positions=config.model.max_positions or context_of(config, origin))
    tokenizer = tokenizer_for(config, origin)
    if spec.encoder_layers:
        spec = replace(spec, decoder_start=spec.first_input(tokenizer.eos))
    if isinstance(origin, Checkpoint) and not spec.is_decoder_only:
        frame_and_pad(tokenizer)
    if "dropout" not in stated("model"):
        spec = replace(spec, dropout=origin.spec.dropout)
    dtype = COMPUTE_DTYPES[config.export.dtype] if config.export.dtype else None
    export(folder, origin.identity, spec, origin.checked_weights(Team()), tokenizer, dtype)
    print(f"Exported {origin.label} to {folder}")
