"""This rank's slice of each global batch."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from ...model.batch import NO_TARGET, Batch
from ...parallel.layout import Layout
from .mixture import NO_ROW, Mixture


@dataclass(frozen=True)
class Microbatches:
    batches: list[Batch]
    targets: int  # counted on the host, where it costs no wait for the device

    @classmethod
    def of(cls, batches: list[Batch], device: torch.device) -> "Microbatches":
        targets = sum(int((batch.targets.numpy() != NO_TARGET).sum()) for batch in batches)
        return cls([batch.to(device) for batch in batches], targets)


@dataclass(frozen=True)
class Loader:
    layout: Layout
    dp_rank: int
    device: torch.device

    def training(self, rows: Mixture, batch_size: int, seed: int, draws: range) -> Iterator[Microbatches]:
        """Each is read while the one before trains. Empty rows fill up the last."""

        def read(first: int) -> Microbatches:
            wanted = np.arange(first, first + batch_size)
            numbers = np.where(wanted < draws.stop, rows.drawn(wanted, seed), NO_ROW)
            seeds = np.array([(draw, 1, seed) for draw in wanted])  # the 1 keeps them apart from validation's
            batches = map(rows.batch, self._own(numbers), self._own(seeds))
            return Microbatches.of(list(batches), self.device)

        # A new thread starts on GPU 0, and pinning memory there could open a second context.
        with ThreadPoolExecutor(1, "prefetch", torch.get_device_module(self.device).set_device, (self.device,)) as pool:
            upcoming = pool.submit(read, draws.start)
            for first in draws[::batch_size]:
                ready, upcoming = upcoming.result(), pool.submit(read, first + batch_size)
                yield ready

    def validation(self, rows: Mixture, max_rows: int | None = None) -> Iterator[Microbatches]:
        """At most `max_rows` rows, evenly spread. Empty rows fill up, so that all ranks make the same passes."""
        count, unit = min(len(rows), max_rows or len(rows)), self.layout.dp * self.layout.micro_batch_size
        for first in range(0, count, unit):
            places = np.arange(first, first + unit)
            numbers = np.where(places < count, places * len(rows) // count, NO_ROW)
            yield Microbatches.of(list(map(rows.batch, self._own(numbers))), self.device)

    def _own(self, by_row: np.ndarray) -> np.ndarray:
        """By microbatch."""
        return by_row.reshape(self.layout.dp, -1, self.layout.micro_batch_size, *by_row.shape[1:])[self.dp_rank]
