"""A stretch of a corpus, cut into rows of `seq_len` tokens with no padding between documents."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ...conf.schema import DataConfig
from ...model.batch import NO_TARGET, Batch
from ...model.errors import UserError
from .corpus import Corpus, prepare
from .sources import open_sources
from .tokenizer import Tokenizer

HELD_OUT_SHARE, HELD_OUT_TOKENS = 0.02, 2**20  # the lesser of the two, from the end of the corpus
MIN_TOKENS = 100


@dataclass(frozen=True)
class Rows:
    corpus: Corpus
    start: int
    stop: int
    seq_len: int
    mask_documents: bool

    def __len__(self) -> int:
        return math.ceil((self.stop - self.start - 1) / self.seq_len)

    def batch(self, numbers: np.ndarray) -> Batch:
        """Past the end, rows are padding and have no targets."""
        offsets = self.start + numbers[:, None] * self.seq_len + np.arange(self.seq_len + 1)
        padding = offsets >= self.stop
        window = self.corpus.tokens[np.minimum(offsets, self.stop - 1)].astype(np.int64)
        starts = np.zeros_like(padding)
        if self.mask_documents:
            ends = self.corpus.ends
            for row, (low, high) in enumerate(np.searchsorted(ends, offsets[:, [0, -1]], side="right")):
                starts[row, ends[low:high] - offsets[row, 0]] = True
        # A document's first token cannot be predicted from the document before, if that is masked.
        targets = np.where(padding | starts, NO_TARGET, window)[:, 1:]
        return Batch.of(
            torch.from_numpy(window[:, :-1].copy()),
            torch.from_numpy(targets.copy()),
            torch.from_numpy(starts[:, :-1]) if self.mask_documents else None,
        )


def load_rows(config: DataConfig, tokenizer: Tokenizer) -> tuple[Rows, Rows]:
    """The training rows and the validation rows."""
    train, *given = (prepare(key, source, tokenizer, config.cache_dir) for key, source in open_sources(config).items())

    def rows(corpus: Corpus, start: int = 0, stop: int | None = None) -> Rows:
        # One document needs no mask, and attention is faster without.
        masked = config.mask_documents and len(corpus.ends) > 1
        return Rows(corpus, start, stop or len(corpus.tokens), config.seq_len, masked)

    if given:
        return rows(train), rows(given[0])
    total = len(train.tokens)
    if total < MIN_TOKENS:
        raise UserError(
            f"data.path has {total} tokens: too few to hold some out. Give at least {MIN_TOKENS}, or set data.val_path."
        )
    split = total - min(int(total * HELD_OUT_SHARE), HELD_OUT_TOKENS)
    return rows(train, stop=split), rows(train, start=split)
