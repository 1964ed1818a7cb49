"""A tokenizer's chat template: how it lays out messages, and what ends a reply."""

import re
from contextlib import suppress
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from ...model.errors import UserError, first_line
from .tokenizer import Tokenizer

PLACEHOLDER, BREAK = "\ufdd0", "\ufdd1"  # Unicode reserves these for a program's own use
TODAY = date(2024, 7, 26)  # for templates that show the date, which would make other tokens every day
SHOWS_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template:
            raise UserError("The tokenizer has no chat template. Give it one, as with data.chat_template=plain.")
        self.tokenizer = tokenizer
        self.template = SHOWS_DATE.sub(lambda call: repr(TODAY.strftime(call[2])), tokenizer.chat_template)
        self.backend = _copy_backend(tokenizer)
        decoder = self.backend.get_added_tokens_decoder()
        self.added = {number: token for number, token in decoder.items() if token.content.strip()}
        self.special = _any_of([token.content for token in self.added.values() if token.special])
        self.frame = lru_cache(maxsize=256)(self._render_frame)

        last = self.frame(("user", "assistant")) or self.frame(("system", "user", "assistant"))
        if len(last) < 2:
            self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}])  # to say why
            raise UserError("the chat template shows no `content` of `messages`. Set data.chat_template.")
        self.ending, self.end_token = self._ending_in(last[-1])
        # Some templates close an earlier reply with another token than the last.
        earlier = [self._ending_in(after) for after in self.frame(("user", "assistant") * 2)[2:3]]
        self.endings = [self.ending, *(text for text, token in earlier if None not in (token, self.end_token))]

    def _ending_in(self, after: str) -> tuple[str, int | None]:
        """Of what follows a reply, the text that closes it, and its token if it has one."""
        end = _any_of([token.content for token in self.added.values()]).search(after)
        return (after[: end.end()], self.backend.token_to_id(end[0])) if end else (after.rstrip(), None)

    def closing(self, after: str) -> int:
        """How much of what follows a reply belongs to it."""
        return next((len(ending) for ending in self.endings if after.startswith(ending)), 0)

    @cached_property
    def _mending_backend(self) -> Any:
        """Special tokens are found before the normalizer runs. So one with a BREAK stays text, and loses the BREAK."""
        from tokenizers import normalizers

        backend = _copy_backend(self.tokenizer)
        steps = [normalizers.Replace(BREAK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return backend

    def encode(self, text: str) -> Any:
        return (self._mending_backend if BREAK in text else self.backend).encode(text, add_special_tokens=False)

    def prompt(self, messages: list[dict[str, Any]]) -> list[int]:
        """Up to where the next reply begins."""
        return self.encode(self.render(self.as_text(messages), add_generation_prompt=True)).ids

    def _render_frame(self, roles: tuple[str, ...]) -> list[str]:
        """The text before, between and after messages of these roles."""
        with suppress(UserError):  # as when a tool's result must follow a call
            return self.render([{"role": role, "content": PLACEHOLDER} for role in roles]).split(PLACEHOLDER)
        return []

    def render(self, messages: list[dict[str, Any]], tools: Any = None, add_generation_prompt: bool = False) -> str:
        try:
            return self.tokenizer.huggingface.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.template,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(f"the chat template fails: {first_line(error)}") from error

    def as_text(self, value: Any) -> Any:
        """Keeps a message that spells a special token from ending its turn."""
        if isinstance(value, str) and not self.tokenizer.parse_special_tokens:
            return self.special.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self.as_text(item) for key, item in value.items()}
        return list(map(self.as_text, value)) if isinstance(value, list) else value


def end_tokens(tokenizer: Tokenizer) -> list[int]:
    """Every token that ends a document or a turn."""
    given = tokenizer.generation.get("eos_token_id")
    ends = [tokenizer.eos, *(given if isinstance(given, list) else [given])]
    with suppress(UserError):  # without a template that works, there are no turns
        ends.append(Chat(tokenizer).end_token if tokenizer.chat_template else None)
    return [token for token in dict.fromkeys(ends) if token is not None]


def _copy_backend(tokenizer: Tokenizer) -> Any:
    from tokenizers import Tokenizer as Backend

    backend: Any = Backend.from_str(tokenizer.huggingface.backend_tokenizer.to_str())
    backend.post_processor = None  # which would trim the offsets
    return backend


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
