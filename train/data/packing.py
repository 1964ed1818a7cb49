"""Whole examples into as few rows as can quickly be found."""

import json
from bisect import bisect_left, insort
from pathlib import Path

import numpy as np

from .cache import Cache, digest
from .corpus import Corpus, map_array

WINDOW = 2**15  # examples that are packed together, which bounds the memory
PAIRS_WINDOW = 2**12  # the same for sources with targets, where it bounds the time


class Packing:
    """Row r holds the examples `members[ends[r - 1] : ends[r]]`."""

    def __init__(self, corpus: Corpus, examples: range, seq_len: int, cache: Cache, source_len: int = 0) -> None:
        name = f"rows-{digest(corpus.summary.fingerprint, examples.start, examples.stop, seq_len, source_len)}"
        folder = cache.entry(name, lambda folder: _write(folder, corpus, examples, seq_len, source_len))
        counts = json.loads((folder / "counts.json").read_text())
        self.cut: int = counts["cut"]  # examples that are longer than a row
        self.room = f"data.source_len={source_len} or " * bool(source_len) + f"data.seq_len={seq_len}"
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


def fit_both(shares: np.ndarray) -> np.ndarray:
    """The row for each of [examples, 2] shares of a row's two sides. A row takes what best matches its room."""
    rows, waiting, (first, second), row = np.empty(len(shares), np.int64), np.arange(len(shares)), shares.T.copy(), 0
    while len(waiting):
        room, taken = (1.0, 1.0), []
        while True:
            match = np.where(
                (first <= room[0] + 1e-9) & (second <= room[1] + 1e-9), first * room[0] + second * room[1], -1
            )
            if match[best := int(match.argmax())] < 0:
                break
            room = room[0] - first[best], room[1] - second[best]
            first[best] = 2
            taken.append(best)
        rows[waiting[taken]], row = row, row + 1
        waiting, first, second = (np.delete(each, taken) for each in (waiting, first, second))
    return rows


def _pack(
    corpus: Corpus, bounds: np.ndarray, seq_len: int, source_len: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each example between `bounds`: its row, how many of that row's `seq_len` it fills, and whether it is cut."""
    if not source_len:
        needed = np.diff(bounds) - 1  # its last token is only a target, and takes no place
        return best_fit(needed.clip(1, seq_len), seq_len), needed.clip(1, seq_len), needed > seq_len
    assert corpus.targets is not None
    targets = np.add.reduceat(corpus.targets[bounds[0] : bounds[-1]], bounds[:-1] - bounds[0], dtype=np.int64)
    shares = np.stack([(np.diff(bounds) - targets) / source_len, targets / seq_len], axis=1)
    return fit_both(shares.clip(max=1)), targets.clip(max=seq_len), shares.max(1) > 1


def _write(folder: Path, corpus: Corpus, examples: range, seq_len: int, source_len: int) -> None:
    counts, window = {"rows": 0, "cut": 0, "filled": 0}, PAIRS_WINDOW if source_len else WINDOW
    with open(folder / "members.bin", "wb") as members, open(folder / "ends.bin", "wb") as ends:
        for first in examples[::window]:
            bounds = np.concatenate([[corpus.start_of(first)], corpus.ends[first : min(first + window, examples.stop)]])
            rows, filled, cut = _pack(corpus, bounds, seq_len, source_len)
            members.write((first + np.argsort(rows, kind="stable")).astype("<i8").data)
            ends.write((first - examples.start + np.bincount(rows).cumsum()).astype("<i8").data)
            counts["rows"] += int(rows.max()) + 1
            counts["cut"] += int(cut.sum())
            counts["filled"] += int(filled.sum())
    (folder / "counts.json").write_text(json.dumps(counts))
