"""Which tokens of a conversation are replies.

Few templates mark their replies, and some rewrite earlier turns. So a reply is found by rendering the conversation
again with a placeholder for it: what differs is the reply.
"""

from bisect import bisect_left
from itertools import accumulate, chain
from typing import Any

import numpy as np

from ...model.errors import UserError, blaming
from .chat import PLACEHOLDER, Chat
from .documents import Conversation

type Messages = list[dict[str, Any]]
type Span = tuple[int, int]  # of a reply and its ending, in the rendered text


def encode_conversation(chat: Chat, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
    """The tokens up to the end of the last reply, and which of them are targets."""
    with blaming(conversation.where):
        text, spans = _find_replies(chat, conversation)
    encoding = chat.encode(text[: spans[-1][1]])
    # If no token closes a reply, an EOS must teach the model to stop.
    ids, tokens = encoding.ids + [chat.tokenizer.eos] * (chat.end_token is None), range(len(encoding))
    targets, chars = np.arange(len(ids)) >= len(tokens), encoding.token_to_chars
    for start, stop in spans:
        first = bisect_left(tokens, start + 1, key=lambda token: chars(token)[1])
        # A header's token may have swallowed the whitespace that a reply starts with.
        first += first < len(tokens) and chars(first)[0] < start and ids[first] in chat.added
        targets[first : bisect_left(tokens, stop, key=lambda token: chars(token)[0])] = True
    return np.array(ids, np.uint32), targets


def _find_replies(chat: Chat, conversation: Conversation) -> tuple[str, list[Span]]:
    messages, tools = chat.as_text(conversation.messages), chat.as_text(conversation.tools or None)
    text = chat.render(messages, tools)
    if any(message.get("tool_calls") for message in messages):
        without_calls = [{key: each[key] for key in each if key != "tool_calls"} for each in messages]
        if chat.render(without_calls, tools) == text:
            raise UserError("the chat template does not show its tool_calls. Choose a data.chat_template that does.")
    spans = _verbatim(chat, messages, conversation.replies, text) or [
        span for index in conversation.replies if (span := _by_difference(chat, messages, tools, index, text))
    ]
    if not spans:
        raise UserError("the chat template shows none of its replies.")
    return text, spans


def _verbatim(chat: Chat, messages: Messages, replies: list[int], text: str) -> list[Span] | None:
    """The usual case needs no more rendering: the messages stand in a frame that depends on their roles alone."""
    frame = chat.frame(tuple(message["role"] for message in messages))
    for as_shown in (str, str.strip) if len(frame) == len(messages) + 1 else ():
        contents = [as_shown(message["content"]) for message in messages]
        parts = [*chain.from_iterable(zip(frame, contents, strict=False)), frame[-1]]
        if "".join(parts) == text:
            ends = list(accumulate(map(len, parts)))
            return [(ends[2 * index], ends[2 * index + 1] + chat.closing(frame[index + 1])) for index in replies]
    return None


def _by_difference(chat: Chat, messages: Messages, tools: Any, index: int, text: str) -> Span | None:
    replaced = [*messages[:index], {"role": "assistant", "content": PLACEHOLDER}, *messages[index + 1 :]]
    before, shown, after = chat.render(replaced, tools).partition(PLACEHOLDER)
    if not shown:
        return None
    if not text.startswith(before):
        # The template has put a part of the reply, such as its reasoning, in a frame. The model writes that too.
        before, header = _common_start(before, text), chat.render(messages[:index], tools, add_generation_prompt=True)
        before = header if before.startswith(header) else before
    if not text.endswith(after, len(before)):
        after = _common_start(after[::-1], text[len(before) :][::-1])[::-1]
    return len(before), len(text) - len(after) + chat.closing(after)


def _common_start(one: str, other: str) -> str:
    return one[: bisect_left(range(len(one)), True, key=lambda index: not other.startswith(one[: index + 1]))]
