"""The rows of several sources, numbered in one sequence and drawn by weight."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...model.batch import Batch
from .objectives import Objective, Rows
from .order import shuffled

NO_ROW = -1  # all padding
PERIOD = 2**18  # draws after which the turns of the sources repeat. A share is exact to one in this many


class Mixture:
    def __init__(
        self, sources: Sequence[Rows], objective: Objective, mask_documents: bool, weights: Sequence[float] = (1,)
    ) -> None:
        self.sources, self.objective = sources, objective
        self.shares = np.array(weights) / sum(weights)
        self.firsts = np.cumsum([0, *map(len, sources)])
        # One document needs no mask, and attention is faster without.
        self.masked = mask_documents and any(len(rows.corpus.ends) > 1 for rows in sources)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def drawn(self, draws: np.ndarray, seed: int) -> np.ndarray:
        """The row for each of `draws`, which count from the start of training. Each source has epochs of its own."""
        owners, turns, per_period = self._turns
        periods, places = np.divmod(draws, len(owners))
        numbers = np.empty_like(draws)
        for index, rows in enumerate(self.sources):
            own = owners[places] == index
            own_draws = periods[own] * per_period[index] + turns[places[own]]
            numbers[own] = self.firsts[index] + shuffled(own_draws, len(rows), seed, stream=index)
        return numbers

    @cached_property
    def _turns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each draw of a period, its source and how many turns that has had. Then each source's turns in all."""
        counts = np.maximum(np.rint(self.shares * PERIOD), 1).astype(np.int64)
        counts //= np.gcd.reduce(counts)
        owners, turns = np.repeat(np.arange(len(counts)), counts), np.concatenate(list(map(np.arange, counts)))
        evenly_spread = np.argsort((turns + 0.5) / counts[owners], kind="stable")
        return owners[evenly_spread], turns[evenly_spread], counts

    def batch(self, numbers: np.ndarray, seeds: np.ndarray | None = None) -> Batch:
        """Without `seeds`, whatever is random in a row is the same every time."""
        owners = np.searchsorted(self.firsts, numbers, side="right") - 1
        places = [
            None if number == NO_ROW else (self.sources[owner], int(number - self.firsts[owner]))
            for number, owner in zip(numbers, owners, strict=True)
        ]
        return self.objective.batch(places, self.masked, (numbers if seeds is None else seeds).tolist())
