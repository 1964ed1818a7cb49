"""From a prompt's text to its continuation's, as it is written."""

import unicodedata
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ..conf.schema import Config
from ..model.errors import UserError, first_line
from ..model.generate import Decoder, generate
from .data.chat import Chat, end_tokens
from .data.tokenizer import Tokenizer


class Continuation:
    def __init__(self, tokenizer: Tokenizer, config: Config, context: int) -> None:
        settings, spec = config.generate, config.model
        self.tokenizer, self.settings, self.context, self.source = tokenizer, settings, context, None
        if not spec.causal:
            raise UserError("This model is an encoder alone. It fills in masked tokens, and cannot continue a text.")
        if bool(spec.features) != (settings.features is not None):
            raise UserError(
                f"generate.features is a source of frames, and this model has model.features={spec.features}."
            )
        self.ends, self.ending = end_tokens(tokenizer), ""
        if any(unicodedata.category(char) == "Cs" for char in settings.prompt + (settings.system or "")):
            raise UserError("generate.prompt or generate.system is not UTF-8 text.")
        if spec.encoder_layers:
            self.source = _source(tokenizer, config)
            self.prompt = [spec.first_input(tokenizer.eos)]
            self.settings = replace(settings, max_new_tokens=min(settings.max_new_tokens, context))
        elif settings.chat:
            chat, turns = Chat(tokenizer), {"system": settings.system, "user": settings.prompt}
            self.prompt = chat.prompt(
                [{"role": role, "content": text} for role, text in turns.items() if text is not None]
            )
            self.ending = chat.ending if chat.end_token is None else ""
        else:
            ids = tokenizer.encode([settings.prompt])[0].tolist()
            has_start = ids[: len(tokenizer.start)] == tokenizer.start
            # In training, a document without a BOS follows the EOS of the one before.
            self.prompt = (ids if has_start else tokenizer.start + ids) or [tokenizer.eos]
        if (length := len(self.prompt if self.source is None else self.source)) > context:
            raise UserError(
                f"generate.prompt has {length:,} tokens, and the model's context is {context:,}. Shorten it."
            )
        # Some tokenizers drop the space at the start of a text, so new tokens are decoded behind a stand-in for the
        # prompt. Not behind the prompt itself: half a character after its byte tokens would garble them too.
        self.lead_in = (
            tokenizer.encode(["a"])[0].tolist() if tokenizer.decode(self.prompt) and self.source is None else []
        )
        self.tokens: list[int] = []

    @property
    def has_forgotten(self) -> bool:
        """Whether the last token was drawn after more than the context holds."""
        return len(self.prompt) + len(self.tokens[:-1]) > self.context

    def stream(self, decoder: Decoder) -> Iterator[str]:
        """Until an end token, or the text that ends a reply."""
        shown, text, self.tokens = 0, "", []
        arguments = self.prompt, self.settings, self.context, self.tokenizer.size, self.source
        with closing(generate(decoder, *arguments)) as tokens:
            for token in tokens:
                if token in self.ends:
                    break
                self.tokens.append(token)
                text = self._text()
                if self.ending and self.ending in text:
                    text = text.partition(self.ending)[0]
                    break
                # Hold back what may be half of a character, or the start of the ending.
                settled = max(len(text.rstrip("\ufffd")) - len(self.ending), shown)
                yield text[shown:settled]
                shown = settled
        yield text[shown:]

    def _text(self) -> str:
        sentinels = self.source is not None and self.tokenizer.parse_special_tokens  # they mark T5's spans
        text = self.tokenizer.decode(self.lead_in + self.tokens, sentinels)
        return text.removeprefix(self.tokenizer.decode(self.lead_in))


def _source(tokenizer: Tokenizer, config: Config) -> torch.Tensor:
    settings, features = config.generate, config.model.features
    if settings.chat:
        raise UserError("generate.chat is for decoder-only models. This one's encoder reads generate.prompt as it is.")
    if settings.features is None:
        [ids] = tokenizer.encode([config.data.prompt_prefix + settings.prompt])
        return torch.from_numpy(np.concatenate(tokenizer.framed(ids), dtype=np.int64))
    if settings.prompt:
        raise UserError("This model's encoder reads generate.features, and no generate.prompt. Leave that out.")
    try:
        frames = np.load(Path(settings.features).expanduser(), allow_pickle=False).astype(np.float32)
    except (OSError, ValueError, EOFError, AttributeError) as error:
        raise UserError(f"generate.features={settings.features} is no .npy of numbers: {first_line(error)}") from error
    if frames.shape[1:] != (features,) or not len(frames) or not np.isfinite(frames).all():
        raise UserError(f"generate.features must be finite and [frames, {features}], and is {list(frames.shape)}.")
    return torch.from_numpy(frames)


def printable(text: str) -> str:
    """A model's control characters must not reach a terminal."""
    return "".join(char if char in "\n\t" or unicodedata.category(char) != "Cc" else "\ufffd" for char in text)
