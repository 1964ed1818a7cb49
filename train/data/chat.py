"""Conversations through a chat template, and which of their tokens are replies.

Few templates mark their replies, and some rewrite earlier turns. So a reply is found by rendering the conversation
again with a placeholder for it: what differs is the reply.
"""

import re
from bisect import bisect_left, bisect_right
from contextlib import suppress
from datetime import date
from functools import cached_property, lru_cache
from itertools import accumulate, chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from ...model.errors import UserError, blaming, first_line
from .documents import Conversation
from .tokenizer import HuggingFaceTokenizer, Tokenizer

PLACEHOLDER, BREAK = "\ufdd0", "\ufdd1"  # Unicode reserves these for a program's own use
TODAY = date(2024, 7, 26)  # for templates that show the date, which would make other tokens every day
SHOWS_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
BUILT_IN = {
    "plain": ("<|{{ message.role }}|>\n{{ message.content }}{{ eos_token }}\n", "<|assistant|>\n"),
    "chatml": ("<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n", "<|im_start|>assistant\n"),
}


def find_template(setting: str, tokenizer: Tokenizer) -> str | None:
    """What `data.chat_template` names."""
    if setting == "none":
        return None
    if setting in BUILT_IN:
        turn, prompt = BUILT_IN[setting]
        turns = "{% for message in messages %}" + turn + "{% endfor %}"
        return (
            "{{ bos_token }}" * bool(tokenizer.start)
            + turns
            + "{% if add_generation_prompt %}"
            + prompt
            + "{% endif %}"
        )
    if "{%" in setting or "{{" in setting:
        return setting
    with blaming(f"data.chat_template={setting}"):
        advice = "Give `plain`, `chatml`, `none`, a Jinja template or its UTF-8 file, or a model that has one."
        file = Path(setting).expanduser()
        try:
            found = file.read_text("utf-8-sig") if file.is_file() else HuggingFaceTokenizer.load(setting).chat_template
        except (OSError, UnicodeError, UserError) as error:
            raise UserError(f"cannot be read. {advice}") from error
        if not found:
            raise UserError(f"holds no chat template. {advice}")
        return found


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
        self._frame = lru_cache(maxsize=256)(self._render_frame)

        last = self._frame(("user", "assistant")) or self._frame(("system", "user", "assistant"))
        if len(last) < 2:
            self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}])  # to say why
            raise UserError("the chat template shows no `content` of `messages`. Set data.chat_template.")
        self.ending, self.end_token = self._ending_in(last[-1])
        # Some templates close an earlier reply with another token than the last.
        earlier = [self._ending_in(after) for after in self._frame(("user", "assistant") * 2)[2:3]]
        self.endings = [self.ending, *(text for text, token in earlier if None not in (token, self.end_token))]

    def _ending_in(self, after: str) -> tuple[str, int | None]:
        """Of what follows a reply, the text that closes it, and its token if it has one."""
        end = _any_of([token.content for token in self.added.values()]).search(after)
        return (after[: end.end()], self.backend.token_to_id(end[0])) if end else (after.rstrip(), None)

    def _closing(self, after: str) -> int:
        return next((len(ending) for ending in self.endings if after.startswith(ending)), 0)

    @cached_property
    def _mending_backend(self) -> Any:
        """Special tokens are found before the normalizer runs. So one with a BREAK stays text, and loses the BREAK."""
        from tokenizers import normalizers

        backend = _copy_backend(self.tokenizer)
        steps = [normalizers.Replace(BREAK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return backend

    def _encode(self, text: str) -> Any:
        return (self._mending_backend if BREAK in text else self.backend).encode(text, add_special_tokens=False)

    def prompt(self, messages: list[dict[str, Any]]) -> list[int]:
        """Up to where the next reply begins."""
        return self._encode(self._render(self._as_text(messages), add_generation_prompt=True)).ids

    def encode(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The tokens up to the end of the last reply, and which of them are targets."""
        messages, tools = self._as_text(conversation.messages), self._as_text(conversation.tools or None)
        with blaming(conversation.where):
            text = self._render(messages, tools)
            spans = self._verbatim(messages, conversation.replies, text) or [
                span for index in conversation.replies if (span := self._locate(index, messages, tools, text))
            ]
            without_calls = [{key: each[key] for key in each if key != "tool_calls"} for each in messages]
            if any(each.get("tool_calls") for each in messages) and self._render(without_calls, tools) == text:
                raise UserError(
                    "the chat template does not show its tool_calls. Choose a data.chat_template that does."
                )
            if not spans:
                raise UserError("the chat template shows none of its replies.")
        encoding = self._encode(text[: spans[-1][1]])
        # If no token closes a reply, an EOS must teach the model to stop.
        ids, offsets = encoding.ids + [self.tokenizer.eos] * (self.end_token is None), encoding.offsets
        targets = np.arange(len(ids)) >= len(offsets)
        for start, stop in spans:
            first = bisect_right(offsets, start, key=itemgetter(1))
            # A header's token may have swallowed the whitespace that a reply starts with.
            first += first < len(offsets) and offsets[first][0] < start and ids[first] in self.added
            targets[first : bisect_left(offsets, stop, key=itemgetter(0))] = True
        return np.array(ids, np.uint32), targets

    def _verbatim(self, messages: list[dict[str, Any]], replies: list[int], text: str) -> list[tuple[int, int]] | None:
        """The usual case needs no more rendering: the messages stand in a frame that depends on their roles alone."""
        frame = self._frame(tuple(message["role"] for message in messages))
        for as_shown in (str, str.strip) if len(frame) == len(messages) + 1 else ():
            contents = [as_shown(message["content"]) for message in messages]
            parts = [*chain.from_iterable(zip(frame, contents, strict=False)), frame[-1]]
            if "".join(parts) == text:
                ends = list(accumulate(map(len, parts)))
                closed = (self._closing(frame[index + 1]) for index in replies)
                return [(ends[2 * index], ends[2 * index + 1] + n) for index, n in zip(replies, closed, strict=True)]
        return None

    def _render_frame(self, roles: tuple[str, ...]) -> list[str]:
        with suppress(UserError):  # as when a tool's result must follow a call
            return self._render([{"role": role, "content": PLACEHOLDER} for role in roles]).split(PLACEHOLDER)
        return []

    def _locate(self, index: int, messages: list[dict[str, Any]], tools: Any, text: str) -> tuple[int, int] | None:
        """Where in `text` a reply and its ending are."""
        replaced = [*messages[:index], {"role": "assistant", "content": PLACEHOLDER}, *messages[index + 1 :]]
        before, shown, after = self._render(replaced, tools).partition(PLACEHOLDER)
        if not shown:
            return None
        if not text.startswith(before):
            # The template has put a part of the reply, such as its reasoning, in a frame. The model writes that too.
            before, header = _common_start(before, text), self._render(messages[:index], tools, True)
            before = header if before.startswith(header) else before
        if not text.endswith(after, len(before)):
            after = _common_start(after[::-1], text[len(before) :][::-1])[::-1]
        return len(before), len(text) - len(after) + self._closing(after)

    def _render(self, messages: list[dict[str, Any]], tools: Any = None, add_generation_prompt: bool = False) -> str:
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

    def _as_text(self, value: Any) -> Any:
        """Keeps a message that spells a special token from ending its turn."""
        if isinstance(value, str) and not self.tokenizer.parse_special_tokens:
            return self.special.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self._as_text(item) for key, item in value.items()}
        return list(map(self._as_text, value)) if isinstance(value, list) else value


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


def _common_start(one: str, other: str) -> str:
    return one[: bisect_left(range(len(one)), True, key=lambda index: not other.startswith(one[: index + 1]))]


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
