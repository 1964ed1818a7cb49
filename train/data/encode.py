"""Documents to tokens, on every core, with little of the corpus in memory at once."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from ...model.errors import UserError
from ..process import die_with_parent
from .chat import Chat
from .corpus import Encoded, Reader
from .documents import Conversation, Document, LongText, Pair
from .passages import PASSAGE, Passage, passages_of
from .replies import encode_conversation
from .tokenizer import Tokenizer

BATCH_CHARACTERS = 2**18

type Item = str | Passage | Pair | Conversation | None


class Encoder:
    def __init__(self, tokenizer: Tokenizer, reader: Reader) -> None:
        self.tokenizer, self.reader = tokenizer, reader

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer)

    def __call__(self, batch: list[Item]) -> Encoded:
        items: list[Any] = [item for item in batch if item is not None]
        if items and self.reader.has_encoder:
            return self._sources_and_targets(items, skipped=len(batch) - len(items))
        if items and isinstance(items[0], Pair | Conversation):
            tokens, targets = zip(*map(self._example, items), strict=True)
            for each in targets:
                each[0] = False  # nothing comes before it
            ends = np.cumsum([len(each) for each in tokens])
            return Encoded(np.concatenate(tokens), ends, np.concatenate(targets), len(batch) - len(items))

        parts, ends, length = [np.empty(0, np.uint32)], [], 0
        texts = [item if type(item) is str else item.text for item in items]
        for item, ids in zip(items, self.tokenizer.encode(texts), strict=True):
            _, repeated, first, last = (item, 0, True, True) if type(item) is str else item
            for part in self.tokenizer.framed(ids[repeated:], first, last):
                parts.append(part)
                length += len(part)
            if last:
                ends.append(length)
        return Encoded(np.concatenate(parts), np.array(ends, np.int64), None, len(batch) - len(items))

    def _sources_and_targets(self, pairs: list[Any], skipped: int) -> Encoded:
        features = self.reader.features
        for pair in pairs:
            if not isinstance(pair, Pair):
                raise UserError(
                    "a model with an encoder learns from sources and targets. Name their fields with data.prompt_field "
                    "and data.response_field, or a file of targets with data.target_path or data.val_target_path."
                )
            _require_features(pair, features)
        if features:
            sources = [np.zeros(len(pair.prompt), np.uint32) for pair in pairs]
        else:
            encoded = self.tokenizer.encode([pair.prompt for pair in pairs])
            sources = [np.concatenate(self.tokenizer.framed(ids)) for ids in encoded]
        encoded = self.tokenizer.encode([pair.response for pair in pairs])
        targets = [np.concatenate(self.tokenizer.framed(ids, first=False)) for ids in encoded]

        parts = [part for both in zip(sources, targets, strict=True) for part in both]
        lengths, frames = np.array(list(map(len, parts))), None
        is_target = np.repeat(np.arange(len(parts)) % 2 == 1, lengths)
        if features:
            frames = np.zeros((len(is_target), features), "<f4")
            frames[~is_target] = np.concatenate([pair.prompt for pair in pairs])
        return Encoded(np.concatenate(parts), lengths.cumsum()[1::2], is_target, skipped, frames)

    def _example(self, item: Pair | Conversation) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(item, Pair):
            _require_features(item, 0)
        if isinstance(item, Pair) and self.tokenizer.chat_template:
            messages = [{"role": "user", "content": item.prompt}, {"role": "assistant", "content": item.response}]
            item = Conversation(messages, replies=[1], where=item.where)
        if isinstance(item, Conversation):
            return encode_conversation(self.chat, item)
        # Apart, because a prompt is tokenised alone when the model is used.
        prompt, response, newline = self.tokenizer.encode([str(item.prompt), "\n" + item.response, "\n"])
        # Behind a newline, because SentencePiece would put a space before the response, as at the start of a text.
        apart = np.array_equal(response[: len(newline)], newline)
        response = response[len(newline) :] if apart else self.tokenizer.encode([item.response])[0]
        prompt = np.concatenate(self.tokenizer.framed(prompt, last=False))
        tokens = np.concatenate([prompt, *self.tokenizer.framed(response, first=False)])
        return tokens, np.arange(len(tokens)) >= len(prompt)


def _require_features(pair: Pair, features: int) -> None:
    found = 0 if isinstance(pair.prompt, str) else pair.prompt.shape[1]
    if found != features:
        kind = f"frames of {found} features" if found else "text"
        raise UserError(f"{pair.where}: the prompt is {kind}, and model.features={features}.")


def encode(documents: Iterable[Document | None], tokenizer: Tokenizer, reader: Reader) -> Iterator[Encoded]:
    """In their order. Processes, not the tokenizer's threads, because chat templates run in Python."""
    encoder, batches = Encoder(tokenizer, reader), _batches(_items(documents, tokenizer))
    yield from map(encoder, islice(batches, 1))  # here, so that small data needs no workers, and they start warm
    if (second := next(batches, None)) is None:
        return
    workers = len(os.sched_getaffinity(0))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encoder,))
    under_way = deque()
    try:
        for batch in chain([second], batches):
            under_way.append(pool.submit(_work, batch))
            if len(under_way) > 3 * workers:
                yield under_way.popleft().result()
        yield from (each.result() for each in under_way)
    except BrokenProcessPool as error:
        raise UserError("a process that was tokenising it was killed, as when memory runs out.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _items(documents: Iterable[Document | None], tokenizer: Tokenizer) -> Iterator[Item]:
    for document in documents:
        if isinstance(document, LongText):
            passages = passages_of(document.blocks, tokenizer)
            yield next(passages, None)
            yield from passages
        elif type(document) is str and len(document) > 2 * PASSAGE:
            blocks = (document[start : start + PASSAGE] for start in range(0, len(document), PASSAGE))
            yield from passages_of(blocks, tokenizer)
        else:
            yield document


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch, characters, kinds = [], 0, set()
    for item in items:
        batch.append(item)
        kinds.add(type(item))
        characters += 32 + _characters(item)
        if characters >= BATCH_CHARACTERS:
            _require_one_kind(kinds)
            yield batch
            batch, characters = [], 0
    _require_one_kind(kinds)
    yield batch


def _characters(item: Item) -> int:
    if isinstance(item, Pair):
        return len(item.response) + (len(item.prompt) if isinstance(item.prompt, str) else item.prompt.size)
    return len(item) if type(item) is str else len(repr(item))


def _require_one_kind(kinds: set[type]) -> None:
    if kinds & {str, Passage} and kinds & {Pair, Conversation}:
        raise UserError("it holds both plain text and replies. Narrow it with a glob, or list the two in data.mix.")


_encoder: Encoder  # a worker's own


def _start_worker(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()


def _work(batch: list[Item]) -> Encoded:
    return _encoder(batch)
