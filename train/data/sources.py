"""Where documents come from."""

import glob
import hashlib
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from ...conf.schema import DataConfig
from ...model.errors import UserError
from ..folder import holds_run

MAX_FILE_BYTES = 100 * 2**20  # a file is one document, and a tokenizer holds a document in memory many times over
NOT_PLAIN_TEXT = {
    ".json",
    ".jsonl",
    ".ndjson",
    ".csv",
    ".tsv",
    ".parquet",
    ".arrow",
    ".gz",
    ".bz2",
    ".xz",
    ".zst",
    ".zip",
}


class Source(Protocol):
    def fingerprint(self) -> str: ...

    def documents(self) -> Iterator[str]: ...


class TextFiles:
    """A file, a folder or a glob. Each file is one document."""

    def __init__(self, key: str, path: str) -> None:
        self.key = key
        given = Path(path).expanduser()
        matches = (
            [given] if path and given.exists() else map(Path, glob.glob(str(given), recursive=True) if path else [])
        )
        self.files = sorted({file for match in matches for file in _files_in(match)})
        if not self.files:
            nearby = sorted(entry.name for entry in given.parent.glob("[!.]*"))[:10]
            hint = f" {given.parent.resolve()} holds: {', '.join(nearby)}." if nearby else ""
            raise UserError(f"{key}={path} matches no file. Give a text file, a folder of them, or a glob.{hint}")
        for file in self.files:
            if file.suffix.lower() in NOT_PLAIN_TEXT:
                raise UserError(f"{key}: {file} is not plain text. Only text files can be read, one document each.")
            if file.stat().st_size > MAX_FILE_BYTES:
                raise UserError(
                    f"{key}: {file} is over the limit of {MAX_FILE_BYTES >> 20} MiB for one document. "
                    "Split it (`split -C 50m`), and give the folder."
                )

    def fingerprint(self) -> str:
        return _digest(self._read(file) for file in self.files)

    def documents(self) -> Iterator[str]:
        return filter(str.strip, map(self._read, self.files))

    def _read(self, file: Path) -> str:
        try:
            return file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise UserError(f"{self.key}: {file}, line {line}, is not UTF-8 text. Save it as UTF-8.") from error
        except OSError as error:
            raise UserError(f"{self.key}: cannot read {file}: {error.strerror}.") from error


class PythonDocs:
    """Real text that needs no download: this Python's help topics and the top level of its standard library."""

    def fingerprint(self) -> str:
        return _digest(self.documents())

    def documents(self) -> Iterator[str]:
        from pydoc_data.topics import topics

        yield from topics.values()
        for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            yield module.read_text(encoding="utf-8")


def open_sources(config: DataConfig) -> dict[str, Source]:
    """By setting. This finds and checks the files, and reads none."""
    training = PythonDocs() if config.path is None else TextFiles("data.path", config.path)
    if config.val_path is None:
        return {"data.path": training}
    validation = TextFiles("data.val_path", config.val_path)
    if isinstance(training, TextFiles):
        # As with data.path=books data.val_path=books/val.txt. To give the very same files twice is a choice.
        held_out = {file.resolve() for file in validation.files}
        training.files = [file for file in training.files if file.resolve() not in held_out] or training.files
    return {"data.path": training, "data.val_path": validation}


def _files_in(match: Path) -> Iterator[Path]:
    """Without hidden files, or the folders of runs."""
    if not match.is_dir():
        yield match
        return
    for entry in match.iterdir():
        if not entry.name.startswith(".") and not holds_run(entry):
            yield from _files_in(entry)


def _digest(texts: Iterator[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(hashlib.sha256(text.encode()).digest())
    return digest.hexdigest()[:16]
