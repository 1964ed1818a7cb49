"""The cache folder: each entry is made once, is complete or absent, and can be shared by any number of jobs."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from ...model.errors import UserError
from ..disk import checksum, publish, replace_file

CLOCK_TICK_SECONDS = 0.02  # a file changed twice within one tick keeps its time stamp


def digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error


def stamps(files: list[Path]) -> list[tuple[str, int, int, int]]:
    """What changes when a file does, even if its time of modification is set back."""
    with reading():
        found = [(file, file.stat()) for file in files]
    return [(str(file.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in found]


class Cache:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).expanduser()

    def entry(self, name: str, make: Callable[[Path], None]) -> Path:
        """The folder `name`. If it is not there, one job calls `make` to fill it, and the others wait."""
        folder = self.folder / name
        if not folder.exists():
            with self._writing(), self._locked(name):
                if not folder.exists():
                    partial = self.folder / f"{name}.partial"
                    shutil.rmtree(partial, ignore_errors=True)
                    partial.mkdir()
                    try:
                        make(partial)
                        publish(partial, folder)
                    finally:
                        shutil.rmtree(partial, ignore_errors=True)
        return folder

    def content_of(self, files: list[Path]) -> str:
        """A digest of their bytes. They are read only if they have changed since the last call."""
        state = stamps(files)
        if known := self.recall(state):
            return known
        time.sleep(CLOCK_TICK_SECONDS)
        with reading():
            content = digest(*map(checksum, files))
        return self.remember(state, content)

    def recall(self, key: Any) -> str | None:
        note = self.folder / "notes" / digest(key)
        return note.read_text() if note.exists() else None

    def remember(self, key: Any, value: str) -> str:
        if self.recall(key) != value:
            with self._writing():
                (self.folder / "notes").mkdir(exist_ok=True)
                replace_file(self.folder / "notes" / digest(key), value.encode())
        return value

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write to data.cache_dir={self.folder}: {error.strerror}. Choose another."
            ) from error

    def _locked(self, name: str) -> Any:
        lock = FileLock(self.folder / f"{name}.lock")
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            print(f"Waiting for another job to prepare {self.folder / name}", flush=True)
            return lock.acquire()
