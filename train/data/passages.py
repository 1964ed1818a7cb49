"""Cuts a long text into passages that can be tokenised apart, and that give the tokens of the whole."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from .tokenizer import Tokenizer

PASSAGE = 2**15  # characters. A tokenizer needs about a hundred times a text's size in memory
CONTEXT = 128
WORD_END = re.compile(r"(?<=\S)\s")
TRIES = 32


class Passage(NamedTuple):
    """It begins with the end of the one before, because tokenizers treat the start of a text in their own ways."""

    text: str
    repeated: int  # tokens at its start, to be dropped
    first: bool
    last: bool


def passages_of(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Passage]:
    """Nothing, if the text is blank."""
    text, repeated, first, cut_from = "", 0, True, PASSAGE
    for block in blocks:
        text += block
        while len(text) >= cut_from + PASSAGE // 2:
            if found := _find_cut(text, cut_from, tokenizer):
                yield Passage(text[: found[0]], repeated, first, last=False)
                text, repeated, first, cut_from = text[found[0] - CONTEXT :], found[1], False, PASSAGE
            else:
                cut_from += PASSAGE // 2
    if not first or text.strip():
        yield Passage(text, repeated, first, last=True)


def _find_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """A place where what follows does not change the tokens before it, and how many of those its context has."""
    word_ends = (found.start() for found in WORD_END.finditer(text, start, start + PASSAGE // 4))
    for cut in chain(islice(word_ends, TRIES), range(start, start + TRIES)):
        [before], [across] = (tokenizer.encode([text[cut - CONTEXT : stop]]) for stop in (cut, cut + CONTEXT))
        if np.array_equal(before, across[: len(before)]):
            return cut, len(before)
    return None
