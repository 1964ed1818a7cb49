"""This rank's slice of each global batch."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from ...model.batch import NO_TARGET, Batch
from ...parallel.layout import Layout
from .order import shuffled
from .rows import Rows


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

    def training(self, rows: Rows, batch_size: int, seed: int, drawn: int) -> Iterator[Microbatches]:
        """Endless batches, after the `drawn` rows that earlier steps used. Each is read while the one before trains."""

        def read(first: int) -> Microbatches:
            return self._own_slice(rows, shuffled(np.arange(first, first + batch_size), len(rows), seed))

        # A new thread starts on GPU 0, and pinning memory there could open a second context.
        with ThreadPoolExecutor(1, "prefetch", torch.get_device_module(self.device).set_device, (self.device,)) as pool:
            upcoming = pool.submit(read, drawn)
            while True:
                drawn += batch_size
                ready, upcoming = upcoming.result(), pool.submit(read, drawn)
                yield ready

    def validation(self, rows: Rows, max_rows: int) -> Microbatches:
        """At most `max_rows` rows, evenly spread. Empty rows fill up, so that all ranks make the same passes."""
        count = min(len(rows), max_rows)
        unit = self.layout.dp * self.layout.micro_batch_size
        numbers = np.full(math.ceil(count / unit) * unit, len(rows))
        numbers[:count] = np.arange(count) * len(rows) // count
        return self._own_slice(rows, numbers)

    def _own_slice(self, rows: Rows, numbers: np.ndarray) -> Microbatches:
        own = numbers.reshape(self.layout.dp, -1, self.layout.micro_batch_size)[self.dp_rank]
        return Microbatches.of([rows.batch(microbatch) for microbatch in own], self.device)
