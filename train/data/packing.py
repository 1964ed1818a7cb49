"""Whole examples into as few rows as can quickly be found."""

import json
from bisect import bisect_left, insort
from pathlib import Path

import numpy as np

from .cache import Cache, digest
from .corpus import Corpus, map_array

WINDOW = 2**15  # examples that are packed together, which bounds the memory


class Packing:
    """Row r holds the examples `members[ends[r - 1] : ends[r]]`."""

    def __init__(self, corpus: Corpus, examples: range, seq_len: int, cache: Cache, source_len: int = 0) -> None:
        name = f"rows-{digest(corpus.summary.fingerprint, examples.start, examples.stop, seq_len, source_len)}"
        folder = cache.entry(name, lambda folder: _write(folder, corpus, examples, seq_len, source_len))
        counts = json.loads((folder / "counts.json").read_text())
        self.cut: int = counts["cut"]  # examples that are longer than a row
        self.filled: int = counts["filled"]  # places in the rows that are not padding
        self.members = map_array(folder / "members.bin", "<i8", len(examples))
        self.ends = map_array(folder / "ends.bin", "<i8", counts["rows"])

    def examples_in(self, row: int) -> list[int]:
        return self.members[self.ends[row - 1] if row else 0 : self.ends[row]].tolist()


def best_fit(lengths: np.ndarray, room: int) -> np.ndarray:
    """The row for each length. The longest goes first, and each to the fullest row that has room for it."""
    rows, opened = np.empty(len(lengths), np.int64), 0
    free: list[tuple[int, int]] = []  # the room left in each row and its number, sorted
    order = np.argsort(-lengths, kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect_left(free, (length, 0))
        left, row = free.pop(place) if place < len(free) else (room, opened)
        opened = max(opened, row + 1)
        rows[index] = row
        if left > length:
            insort(free, (left - length, row))
    return rows


def _places(corpus: Corpus, bounds: np.ndarray, seq_len: int, source_len: int) -> tuple[np.ndarray, np.ndarray]:
    """How many of a row's `seq_len` places each example between `bounds` keeps others from, and how many it fills."""
    if not source_len:
        needed = np.diff(bounds) - 1  # its last token is only a target, and takes no place
        return needed, needed
    assert corpus.targets is not None
    targets = np.add.reduceat(corpus.targets[bounds[0] : bounds[-1]], bounds[:-1] - bounds[0], dtype=np.int64)
    # Counted by its fuller side, so that what fits a row fits on both.
    return np.maximum(targets, -((targets - np.diff(bounds)) * seq_len // source_len)), targets


def _write(folder: Path, corpus: Corpus, examples: range, seq_len: int, source_len: int) -> None:
    counts = {"rows": 0, "cut": 0, "filled": 0}
    with open(folder / "members.bin", "wb") as members, open(folder / "ends.bin", "wb") as ends:
        for first in examples[::WINDOW]:
            bounds = np.concatenate([[corpus.start_of(first)], corpus.ends[first : min(first + WINDOW, examples.stop)]])
            needed, taken = _places(corpus, bounds, seq_len, source_len)
            lengths = needed.clip(1, seq_len)
            rows = best_fit(lengths, seq_len)
            members.write((first + np.argsort(rows, kind="stable")).astype("<i8").data)
            ends.write((first - examples.start + np.bincount(rows).cumsum()).astype("<i8").data)
            counts["rows"] += int(rows.max()) + 1
            counts["cut"] += int((needed > seq_len).sum())
            counts["filled"] += int(taken.clip(1, seq_len).sum())
    (folder / "counts.json").write_text(json.dumps(counts))
