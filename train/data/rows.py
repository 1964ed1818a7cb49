"""A part of a corpus as rows of `seq_len` tokens."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...model.batch import NO_TARGET
from ...model.errors import UserError
from .corpus import Corpus
from .packing import Packing

HELD_OUT_SHARE, HELD_OUT_TOKENS = 0.02, 2**20  # the lesser of the two, from the end of the corpus
MIN_TOKENS = 100


class Grid(NamedTuple):
    """Each is [rows, seq_len]."""

    tokens: np.ndarray
    targets: np.ndarray
    starts: np.ndarray  # true where a document begins

    @classmethod
    def empty(cls, rows: int, seq_len: int) -> "Grid":
        shape = rows, seq_len
        return cls(np.zeros(shape, np.int64), np.full(shape, NO_TARGET), np.zeros(shape, bool))


@dataclass(frozen=True, eq=False)
class TextRows:
    """The tokens from `start` to `stop`, cut wherever a row is full."""

    corpus: Corpus
    start: int
    stop: int
    seq_len: int

    def __len__(self) -> int:
        return math.ceil((self.stop - self.start - 1) / self.seq_len)

    def read(self, numbers: np.ndarray, masked: bool) -> Grid:
        offsets = self.start + numbers[:, None] * self.seq_len + np.arange(self.seq_len + 1)
        padding = offsets >= self.stop
        window = self.corpus.tokens[np.minimum(offsets, self.stop - 1)].astype(np.int64)
        starts, ends = np.zeros_like(padding), self.corpus.ends
        if masked:
            for row, (low, high) in enumerate(np.searchsorted(ends, offsets[:, [0, -1]], side="right")):
                starts[row, ends[low:high] - offsets[row, 0]] = True
        # A document's first token cannot be predicted from the document before, if that is masked.
        return Grid(window[:, :-1], np.where(padding | starts, NO_TARGET, window)[:, 1:], starts[:, :-1])


@dataclass(frozen=True, eq=False)
class ExampleRows:
    """Whole examples, then padding."""

    corpus: Corpus
    packing: Packing
    seq_len: int

    def __len__(self) -> int:
        return len(self.packing.ends)

    def read(self, numbers: np.ndarray, masked: bool) -> Grid:
        grid = Grid.empty(len(numbers), self.seq_len)
        for number, tokens, targets, starts in zip(numbers, *grid, strict=True):
            column = 0
            for example in self.packing.examples_in(number):
                ids, counted = self._fitted(example)
                places = slice(column, column + len(ids) - 1)
                tokens[places], targets[places] = ids[:-1], np.where(counted, ids, NO_TARGET)[1:]
                column = places.stop
                starts[column : column + 1] = True  # of the next example, or of the padding
        return grid

    def _fitted(self, example: int) -> tuple[np.ndarray, np.ndarray]:
        """A long one loses its end. If that would leave no target, it loses the start of its prompt first."""
        assert self.corpus.targets is not None
        start, stop = self.corpus.start_of(example), int(self.corpus.ends[example])
        if stop - start > self.seq_len + 1:
            prompt = int(self.corpus.targets[start:stop].argmax())
            if prompt > self.seq_len:
                start = min(start + prompt - math.ceil(self.seq_len / 2), stop - self.seq_len - 1)
            stop = start + self.seq_len + 1
        return self.corpus.tokens[start:stop].astype(np.int64), self.corpus.targets[start:stop]


def held_out_from(corpus: Corpus) -> int:
    """The offset of the part that validates: between documents, unless they are texts too long for that."""
    total, documents = len(corpus.tokens), len(corpus.ends)
    if total < MIN_TOKENS if corpus.targets is None else documents < 2:
        needed = f"{MIN_TOKENS} tokens" if corpus.targets is None else "2 examples"
        raise UserError(f"it is too short to hold some out. Give at least {needed}, or set data.val_path.")
    wanted = min(int(total * HELD_OUT_SHARE), HELD_OUT_TOKENS)
    document = min(int(np.searchsorted(corpus.ends, total - wanted, side="right")), documents - 1)
    if corpus.targets is not None:
        return corpus.start_of(max(document, 1))
    between = (offset for offset in map(corpus.start_of, (document, document + 1)))
    return next((offset for offset in between if max(wanted // 2, 2) <= total - offset <= 2 * wanted), total - wanted)
