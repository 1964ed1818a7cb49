"""metrics.jsonl: one line per step, with no gap or repeat after a resume."""

import json
import math
import os
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path


@dataclass
class Metrics:
    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    tokens_per_s: float
    mfu: float
    peak_memory_bytes: int
    stage_memory_bytes: list[int]
    val_loss: float | None = None


class MetricsFile:
    def __init__(self, path: Path, steps_done: int) -> None:
        """Lines after `steps_done` are dropped: no checkpoint kept those steps, and they will run again."""
        self._file = path.open("a+b", buffering=0)
        with path.open("rb") as earlier:
            self._file.truncate(sum(map(len, islice(earlier, steps_done))))

    def write(self, metrics: Metrics) -> None:
        # JSON has no NaN, so a value that is not finite becomes null.
        record = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in asdict(metrics).items()
            if value is not None
        }
        self._file.write(json.dumps(record).encode() + b"\n")

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
