"""metrics.jsonl: one line per step, with no gap or repeat after a resume."""

import json
import math
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

type Record = dict[str, Any]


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
    data_seconds: float = 0.0
    save_seconds: float | None = None
    val_loss: float | None = None
    sample: str | None = None

    @classmethod
    def of(cls, record: Record) -> "Metrics":
        values: Record = {key: math.nan if value is None else value for key, value in record.items()}
        return cls(**values)

    def record(self) -> Record:
        # JSON has no NaN, so a value that is not finite becomes null.
        return {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in asdict(self).items()
            if value is not None
        }


class MetricsFile:
    def __init__(self, path: Path, steps_done: int) -> None:
        """Lines after `steps_done` are dropped: no checkpoint kept those steps, and they will run again."""
        self.path = path
        self._file = path.open("a+b", buffering=0)
        with mapped(path) as lines:
            kept = _end_of_step(lines, steps_done)
        self._file.truncate(kept)
        self._unwritten = bytearray()  # while the disk is full
        self._lock = threading.Lock()

    def write(self, record: Record) -> None:
        """If this raises, the line is kept for the next call."""
        self._write(json.dumps(record).encode() + b"\n")

    def sync(self) -> None:
        self._write(b"")
        os.fsync(self._file.fileno())

    def between(self, after: int, last: int) -> Iterator[Record]:
        with mapped(self.path) as lines:
            start, stop = _end_of_step(lines, after), _end_of_step(lines, last)
            while start < stop:
                end = lines.find(b"\n", start) + 1
                yield json.loads(lines[start:end])
                start = end

    def close(self) -> None:
        self._file.close()

    def _write(self, line: bytes) -> None:
        with self._lock:
            self._unwritten += line
            while self._unwritten:
                del self._unwritten[: self._file.write(bytes(self._unwritten))]


def last_recorded(path: Path, up_to: int) -> int:
    with mapped(path) as lines:
        end = _end_of_step(lines, up_to)
        return json.loads(lines[lines.rfind(b"\n", 0, end - 1) + 1 : end])["step"] if end else 0


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap | bytes]:
    """A long run's file is too large to read at every start."""
    if not path.exists() or not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines:
        yield lines


def _end_of_step(lines: mmap.mmap | bytes, step: int) -> int:
    """The offset after the last whole line of that step or an earlier one, sought from the end."""
    end = lines.rfind(b"\n") + 1 if step else 0
    while end:
        start = lines.rfind(b"\n", 0, end - 1) + 1
        try:
            if json.loads(lines[start:end])["step"] <= step:
                break
        except (ValueError, KeyError, TypeError):
            pass  # after a power cut, the end of a file can hold anything
        end = start
    return end
