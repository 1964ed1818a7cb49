"""What a row means: a text, a prompt with its response, or a conversation."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...conf.schema import SourceConfig
from ...model.errors import UserError, listing


class LongText(NamedTuple):
    """A text that need not fit in memory."""

    blocks: Iterator[str]


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    replies: list[int]  # the messages to learn
    tools: list[Any] | None = None
    where: str = ""  # for errors


class Pair(NamedTuple):
    prompt: str | np.ndarray  # or [frames, features], for an encoder
    response: str
    where: str = ""


type Document = str | LongText | Pair | Conversation
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


def fields_of(source: SourceConfig) -> list[str]:
    """Every one that may be read."""
    named = [*filter(None, (source.text_field, source.prompt_field, source.response_field, source.messages_field))]
    outer = [name.partition(".")[0] for name in named]
    return list(dict.fromkeys([*named, *outer, "messages", "prompt", "completion", "tools"]))


def documents_in(
    rows: Iterable[tuple[int, Any]], source: SourceConfig, place: Callable[[int], str]
) -> Iterator[Document | None]:
    """None for each empty row. The first row's fields decide the kind, unless the settings do."""
    read = None
    for number, row in rows:
        try:
            if row is not None and not isinstance(row, dict):
                raise UserError(f'it is {row!r:.60}, not an object with fields such as {{"text": ...}}.')
            if row:
                read = read or _reader_for(row, source)
            document = read(row) if row and read else None
        except UserError as error:
            raise UserError(f"{place(number)}: {error}") from error
        document = with_prefix(document, source.prompt_prefix)
        yield document._replace(where=place(number)) if isinstance(document, Pair | Conversation) else document


def _reader_for(row: dict[str, Any], source: SourceConfig) -> Callable[[dict[str, Any]], Document | None]:
    if source.prompt_field and source.response_field:
        return partial(_pair, source.prompt_field, source.response_field)
    if source.messages_field:
        return partial(_conversation, source.messages_field)
    if source.text_field == "text" and "text" not in row:
        if "messages" in row:
            return partial(_conversation, "messages")
        if "prompt" in row and "completion" in row:
            return partial(_pair, "prompt", "completion")
    return partial(_text, source.text_field)


def _text(field: str, row: dict[str, Any]) -> str | None:
    text = _string(_get(row, field), field)
    return text if text and not text.isspace() else None


def _pair(prompt_field: str, response_field: str, row: dict[str, Any]) -> Pair | Conversation | None:
    prompt, response = _get(row, prompt_field), _get(row, response_field)
    if isinstance(prompt, list) and not (prompt and isinstance(prompt[0], dict)) and not isinstance(response, list):
        response = _string(response, response_field)
        return Pair(_frames(prompt, prompt_field), response) if prompt and response.strip() else None
    if isinstance(prompt, list) and isinstance(response, list):
        return _chat(prompt + response, row, first=len(prompt))
    prompt, response = _string(prompt, prompt_field), _string(response, response_field)
    return Pair(prompt, response) if prompt.strip() and response.strip() else None


def _frames(value: list[Any], field: str) -> np.ndarray:
    with suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
        frames = np.array(value, np.float32)
        if frames.ndim == 2 and np.isfinite(frames).all():
            return frames
    raise UserError(f"{field!r} is {value!r:.60}, not a list of frames that each hold equally many finite numbers.")


def with_prefix(document: Document | None, prefix: str) -> Document | None:
    if prefix and isinstance(document, Pair) and isinstance(document.prompt, str):
        return document._replace(prompt=prefix + document.prompt)
    return document


def _conversation(field: str, row: dict[str, Any]) -> Conversation | None:
    messages = _get(row, field) or []
    if not isinstance(messages, list):
        raise UserError(
            f"{field!r} is {messages!r:.60}, not a list of messages. A CSV cannot hold one: use JSON Lines."
        )
    return _chat(messages, row, first=0)


def _chat(given: list[Any], row: dict[str, Any], first: int) -> Conversation | None:
    messages = list(map(_message, given))
    answers = ((index, message) for index, message in enumerate(messages) if message["role"] == "assistant")
    replies = [index for index, message in answers if index >= first and message.get("weight") != 0]
    if not any(messages[index]["content"].strip() or messages[index].get("tool_calls") for index in replies):
        return None
    tools = row.get("tools")
    try:
        return Conversation(messages, replies, _plain(json.loads(tools) if tools and type(tools) is str else tools))
    except ValueError as error:
        raise UserError(f"'tools' is {tools!r:.60}, which is not JSON.") from error


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or "role" not in message or not {"content", "tool_calls"} & set(message):
        found = f"the fields {_names(message)}" if isinstance(message, dict) else f"{message!r:.60}"
        raise UserError(f"a message needs a 'role' and a 'content', and one has {found}.")
    if message["role"] not in ROLES:
        raise UserError(f"a message has the role {message['role']!r:.60}. Choose from: {listing(ROLES)}.")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_string(part.get("text"), "text") for part in content)
    return {key: _plain(value) for key, value in message.items() if value is not None} | {
        "content": _string(content, "content")
    }


def _plain(value: Any) -> Any:
    """With its texts checked, and its numbers as JSON Lines would give them."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return float(value) if isinstance(value, Decimal) else _string(value, "messages") if type(value) is str else value


def _get(row: dict[str, Any], field: str) -> Any:
    outer, dot, inner = field.partition(".")
    if field not in row and dot and isinstance(row.get(outer), dict):
        return _get(row[outer], inner)
    if field not in row:
        raise UserError(
            f"there is no field {field!r}. The fields are: {_names(row)}. Name the one to read with data.text_field, "
            "data.messages_field, or data.prompt_field and data.response_field. If a CSV's names run together, "
            "set data.delimiter."
        )
    return row[field]


def _names(row: dict[str, Any]) -> str:
    return f"{listing(map(repr, row)):.500}"


def _string(value: Any, field: str) -> str:
    if type(value) is str:
        try:
            value.isascii() or value.encode()  # pyright: ignore[reportUnusedExpression]
        except UnicodeEncodeError as error:
            raise UserError(f"{field!r} holds half of a surrogate pair, {value[error.start]!r}. Mend it.") from error
        return value
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    if type(value) in (int, float, Decimal):
        return str(_plain(value))
    raise UserError(f"{field!r} is {value!r:.60}, which is not text.")
