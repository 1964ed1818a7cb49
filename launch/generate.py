"""`shardline generate`: prints a continuation, from a checkpoint of any layout, in one process."""

import unicodedata
import warnings
from itertools import islice, takewhile
from pathlib import Path

import torch

from ..conf.schema import Config
from ..model.errors import UserError
from ..model.generate import generate
from ..model.parameters import placed_weights
from ..model.transformer import Transformer
from ..train.checkpoint.store import open_checkpoint
from ..train.checkpoint.tensors import load_tensors
from ..train.hardware import device_type


def run(config: Config) -> None:
    if config.run.dir is None:
        raise UserError("Name the run to sample from: run.dir=FOLDER.")
    checkpoint = open_checkpoint("run.dir", Path(config.run.dir).expanduser(), config.checkpoint.step)
    tokenizer, context, settings = checkpoint.tokenizer(), checkpoint.config.data.seq_len, config.generate
    # In training, a document without a BOS follows the EOS of the one before.
    prompt = tokenizer.encode([settings.prompt])[0].tolist() or [tokenizer.eos]
    if len(prompt) > context:
        raise UserError(
            f"generate.prompt has {len(prompt)} tokens, and the model was trained on {context}. Shorten it."
        )

    with torch.device(device_type(config.train.device)):
        model = Transformer(checkpoint.config.model).eval()
    with warnings.catch_warnings(action="ignore"):  # about loading without a process group, which is what we want
        load_tensors(placed_weights(model), checkpoint.folder)
    tokens = generate(
        model, prompt, context=context, vocab_size=tokenizer.size, temperature=settings.temperature, seed=settings.seed
    )
    new = list(islice(takewhile(lambda token: token != tokenizer.eos, tokens), settings.max_new_tokens))
    # Decoded after the prompt, because some tokenizers drop the space at the start of a text.
    text = tokenizer.decode(prompt + new).removeprefix(tokenizer.decode(prompt))
    print("".join(char if char in "\n\t" or unicodedata.category(char) != "Cc" else "\ufffd" for char in text))
