"""What a model is asked to predict: the next token, masked tokens, or a source's target. Each makes its own batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from ...conf.schema import DataConfig
from ...model.batch import NO_TARGET, Batch
from ...model.errors import UserError
from ...model.spec import ModelSpec
from .cache import Cache
from .corpus import Corpus, Reader
from .packing import Packing
from .rows import ExampleRows, Grid, TextRows
from .tokenizer import Tokenizer

type Rows = TextRows | ExampleRows
type Place = tuple[Rows, int] | None  # a source and the number of a row in it. None: a row of nothing but padding
HIDDEN_SHARE, SWAPPED_SHARE = 0.8, 0.1  # of the masked tokens, as in BERT. The rest stay as they are


class Objective(Protocol):
    def rows(self, corpus: Corpus, cache: Cache, start: int, stop: int) -> Rows:
        """Between two offsets, which for examples lie between documents."""
        ...

    def batch(self, places: Sequence[Place], masked: bool, seeds: Sequence[Any]) -> Batch:
        """`masked`: documents do not see each other. Whatever is random in a row comes from its seed."""
        ...


def objective_of(spec: ModelSpec, config: DataConfig, tokenizer: Tokenizer) -> Objective:
    if spec.encoder_layers:
        return Targets(config.seq_len, config.source_places, spec.features, spec.first_input(tokenizer.eos))
    return NextTokens(config.seq_len) if spec.causal else MaskedTokens(config.seq_len, config.mask_rate, tokenizer)


def reader_of(spec: ModelSpec) -> Reader:
    return Reader(bool(spec.encoder_layers), spec.features)


def _packed(corpus: Corpus, cache: Cache, start: int, stop: int, seq_len: int, source_len: int = 0) -> ExampleRows:
    examples = range(*np.searchsorted(corpus.ends, [start, stop], side="right").tolist())
    return ExampleRows(corpus, Packing(corpus, examples, seq_len, cache, source_len), seq_len)


@dataclass(frozen=True)
class NextTokens:
    seq_len: int

    def rows(self, corpus: Corpus, cache: Cache, start: int, stop: int) -> Rows:
        if corpus.targets is None:
            return TextRows(corpus, start, stop, self.seq_len)
        return _packed(corpus, cache, start, stop, self.seq_len)

    def batch(self, places: Sequence[Place], masked: bool, seeds: Sequence[Any]) -> Batch:
        grid, by_source = Grid.empty(len(places), self.seq_len), {}
        for row, (rows, number) in ((row, place) for row, place in enumerate(places) if place):
            by_source.setdefault(rows, []).append((row, number))
        for rows, own in by_source.items():
            where, numbers = np.array(own).T
            for whole, part in zip(grid, rows.read(numbers, masked), strict=True):
                whole[where] = part
        tokens, targets, starts = map(torch.from_numpy, grid)
        return Batch.of(tokens, targets, starts if masked else None)


@dataclass(frozen=True)
class MaskedTokens:
    seq_len: int
    rate: float
    tokenizer: Tokenizer

    def rows(self, corpus: Corpus, cache: Cache, start: int, stop: int) -> Rows:
        """With room to open and close a text that a row cuts."""
        if corpus.targets is not None:
            raise UserError("an encoder alone learns from plain text, not from replies. Name it with data.text_field.")
        # Text rows leave out a last token that would be only a target. Here that is an EOS, which closing puts back.
        return TextRows(corpus, start, stop, self.seq_len - len(self.tokenizer.start) - 1)

    def batch(self, places: Sequence[Place], masked: bool, seeds: Sequence[Any]) -> Batch:
        grid, most = Grid.empty(len(places), self.seq_len), math.ceil(self.rate * self.seq_len)
        scored = np.tile(np.arange(most), (len(places), 1))
        for place, seed, tokens, targets, starts, columns in zip(places, seeds, *grid, scored, strict=True):
            if place:
                ids, ends = self._framed(*place)
                tokens[: len(ids)] = ids
                starts[[end for end in ends[0 if masked else -1 :] if end < self.seq_len]] = True
                self._hide(tokens[: len(ids)], targets, np.random.default_rng(seed))
                columns[:] = np.argsort(targets == NO_TARGET, kind="stable")[:most]
        tokens, targets, starts = map(torch.from_numpy, grid)
        flat = scored + self.seq_len * np.arange(len(places))[:, None]
        return Batch.of(tokens, targets, starts)._replace(scored=torch.from_numpy(flat).flatten())

    def _framed(self, rows: Rows, number: int) -> tuple[np.ndarray, list[int]]:
        """The row's tokens, and the end of each document among them."""
        assert isinstance(rows, TextRows)
        corpus, first = rows.corpus, rows.start + number * rows.seq_len
        stop = min(first + rows.seq_len, rows.stop)
        low, high = np.searchsorted(corpus.ends, [first, stop - 1], side="right")
        opening = self.tokenizer.start * (corpus.start_of(int(low)) < first)
        closing = [self.tokenizer.eos] * int(corpus.ends[high] > stop)
        ids = np.array([*opening, *corpus.tokens[first:stop].tolist(), *closing])
        return ids, [*(corpus.ends[low:high] - first + len(opening)).tolist(), len(ids)]

    def _hide(self, tokens: np.ndarray, targets: np.ndarray, random: np.random.Generator) -> None:
        eligible = np.flatnonzero(~np.isin(tokens, [*self.tokenizer.start, self.tokenizer.eos]))
        chosen = random.permutation(eligible)[: max(round(self.rate * len(eligible)), 1)]
        targets[chosen], fates = tokens[chosen], random.random(len(chosen))
        swapped = np.where(
            fates < HIDDEN_SHARE + SWAPPED_SHARE, random.integers(self.tokenizer.size, size=len(chosen)), tokens[chosen]
        )
        tokens[chosen] = np.where(fates < HIDDEN_SHARE, self.tokenizer.mask or 0, swapped)


@dataclass(frozen=True)
class Targets:
    """Whole pairs, side by side in a row of sources and a row of targets."""

    seq_len: int
    source_len: int
    features: int
    start: int  # the decoder's first input

    def rows(self, corpus: Corpus, cache: Cache, start: int, stop: int) -> Rows:
        return _packed(corpus, cache, start, stop, self.seq_len, self.source_len)

    def batch(self, places: Sequence[Place], masked: bool, seeds: Sequence[Any]) -> Batch:
        pairs = [self._pairs(*place) if place else [] for place in places]
        grid, shape = Grid.empty(len(places), self.seq_len), (len(places), self.source_len)
        sources = np.zeros((*shape, self.features), np.float32) if self.features else np.zeros(shape, np.int64)
        lengths = np.zeros((2, len(places), max(1, *map(len, pairs))), np.int64)
        for row, own in enumerate(pairs):
            if own:
                source, target = map(np.concatenate, zip(*own, strict=True))
                lengths[:, row, : len(own)] = np.array([list(map(len, pair)) for pair in own]).T
                sources[row, : len(source)], grid.targets[row, : len(target)] = source, target
                grid.tokens[row, 1 : len(target)] = target[:-1]
                grid.tokens[row, [0, *lengths[1, row, : len(own) - 1].cumsum()]] = self.start
        source_lengths, target_lengths = torch.from_numpy(lengths)
        batch = Batch.padded(torch.from_numpy(grid.tokens), target_lengths, torch.from_numpy(grid.targets))
        return batch._replace(source=Batch.padded(torch.from_numpy(sources), source_lengths))

    def _pairs(self, rows: Rows, number: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """A side that is too long loses its end, but a source of tokens keeps its EOS."""
        assert isinstance(rows, ExampleRows)
        corpus, pairs = rows.corpus, []
        assert corpus.targets is not None
        for example in rows.packing.examples_in(number):
            first, stop = corpus.start_of(example), int(corpus.ends[example])
            middle = first + int(corpus.targets[first:stop].argmax())
            source = (corpus.tokens if corpus.frames is None else corpus.frames)[first:middle]
            if len(source) > self.source_len and corpus.frames is None:
                source = np.concatenate([source[: self.source_len - 1], source[-1:]])
            pairs.append((source[: self.source_len], corpus.tokens[middle:stop][: self.seq_len]))
        return pairs
