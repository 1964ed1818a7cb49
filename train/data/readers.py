"""Rows from a file. Its name says its format, and a library reads it.

`datasets` would guess each column's type and name no line in an error, so text formats go to Python's own parsers.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from ...conf.schema import SourceConfig
from ...model.errors import UserError, first_line
from .documents import fields_of

MAX_ROW_CHARACTERS = 2**27
BLOCK = 2**16  # characters
PROSE = (".txt", ".md")
NOT_READ = (".zip", ".tar", ".tgz", ".7z", ".rar", ".xlsx", ".xls", ".docx", ".pdf")

type Rows = Iterator[tuple[int, Any]]  # each with its line, or its number where the format has no lines


def _zstandard(raw: IO[bytes]) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


DECOMPRESS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _zstandard}


@dataclass
class DataFile:
    path: Path
    bytes_read: int = 0

    @property
    def format(self) -> str:
        name = Path(self.path.name.lower())
        return (Path(name.stem) if name.suffix in DECOMPRESS else name).suffix

    @property
    def is_table(self) -> bool:
        return self.format in TABLES

    @property
    def has_known_name(self) -> bool:
        return self.format in (*TABLES, *PROSE, *NOT_READ)

    def place(self, number: int) -> str:
        return f"{self.path}, {'row' if self.format in ('.parquet', '.arrow') else 'line'} {number}"

    def rows(self, source: SourceConfig) -> Rows:
        """Of a table, or of a text with a row per line."""
        if self.is_table:
            return TABLES[self.format](self, source)
        return enumerate(({source.text_field: line.removesuffix("\n")} for line in self.lines()), 1)

    def lines(self, newline: str | None = None) -> Iterator[str]:
        for number, line in enumerate(self._text(lambda file: file.readline(MAX_ROW_CHARACTERS), newline), 1):
            if len(line) == MAX_ROW_CHARACTERS:
                raise UserError(f"{self.place(number)} is over the limit of {len(line):,} characters for a row.")
            yield line

    def counted_lines(self) -> Iterator[str]:
        """As `wc -l` counts them, without their ends. A stray carriage return must not shift all that follow."""
        for number, line in enumerate(self.lines(newline="\n"), 1):
            if number == 1 and "\r" in line.strip() and not line.endswith("\n"):
                raise UserError(f"{self.path} ends its lines with a lone CR. Save it with LF or CRLF.")
            yield line.rstrip("\r\n")

    def blocks(self) -> Iterator[str]:
        return self._text(lambda file: file.read(BLOCK))

    def short_lines(self) -> Iterator[str]:
        """A long line comes in several parts."""
        return self._text(lambda file: file.readline(BLOCK))

    def _text(self, read: Callable[[IO[str]], str], newline: str | None = None) -> Iterator[str]:
        try:
            with self.open() as stream:
                yield from iter(partial(read, io.TextIOWrapper(stream, "utf-8-sig", newline=newline)), "")
        except UnicodeDecodeError as error:
            raise UserError(f"{self.place(self._undecodable_line())} is not UTF-8 text. Save it as UTF-8.") from error

    def _undecodable_line(self) -> int:
        """Text is decoded a buffer at a time, so the error itself does not know."""
        with self.open() as stream:
            text, line = io.TextIOWrapper(stream, "utf-8", "surrogateescape"), 1
            for block in iter(partial(text.read, BLOCK), ""):
                try:
                    line += block.encode().count(b"\n")
                except UnicodeEncodeError as error:
                    return line + block.count("\n", 0, error.start)
        return line

    @contextmanager
    def open(self) -> Iterator[Any]:
        decompress = DECOMPRESS.get(self.path.suffix.lower(), io.BufferedReader)
        try:
            with _CountingFile(self) as raw:
                yield decompress(raw)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{self.path} cannot be read: {first_line(error)}") from error


class _CountingFile(io.FileIO):
    """For the progress bar."""

    def __init__(self, file: DataFile) -> None:
        super().__init__(file.path)
        self.file = file

    def read(self, size: int | None = -1) -> bytes:
        self.file.bytes_read = self.tell()
        return super().read(size)

    def readinto(self, buffer: Any) -> int | None:
        self.file.bytes_read = self.tell()
        return super().readinto(buffer)


def _json_lines(file: DataFile, _: SourceConfig) -> Rows:
    for number, line in enumerate(file.lines(), 1):
        if not line.isspace():
            try:
                yield number, json.loads(line.removeprefix("\ufeff"))  # files joined by `cat` keep each one's BOM
            except (ValueError, RecursionError) as error:
                reason = f"{error.msg}, column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
                hint = " If the file is a list, name it .json." * line.startswith("[")
                raise UserError(f"{file.place(number)} is not one JSON object ({reason}).{hint}") from error


def _json(file: DataFile, _: SourceConfig) -> Rows:
    """A list of objects, or objects one after another. Parsed as it is read, because the list may be huge."""
    import ijson

    parts, line, unfinished = file.short_lines(), 1, 0
    for first in parts:
        if not first.isspace():
            break
        line += first.count("\n")
    else:
        return
    rows = ijson.sendable_list()
    parser = ijson.items_coro(rows, "item" if first.lstrip()[0] == "[" else "", multiple_values=True)
    try:
        for part in chain([first], parts):
            parser.send(part.encode())
            unfinished = 0 if rows else unfinished + len(part)
            if unfinished > MAX_ROW_CHARACTERS:
                raise UserError(f"{file.place(line)} is over the limit of {MAX_ROW_CHARACTERS:,} characters for a row.")
            yield from ((line, row) for row in rows)
            rows.clear()
            line += part.count("\n")
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        raise UserError(f"{file.place(line)} is not valid JSON ({first_line(error)}).") from error


def _delimited(delimiter: str, file: DataFile, source: SourceConfig) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    delimiter, quoting = source.delimiter or delimiter, csv.QUOTE_NONE if source.quoting is False else csv.QUOTE_MINIMAL
    reader = csv.reader(file.lines(), delimiter=delimiter, quoting=quoting, strict=True)
    header, line = None, 1
    try:
        for cells in reader:
            if header is None and any(map(str.strip, cells)):
                header = [name.strip() for name in cells]
                if repeated := [name for name in fields_of(source) if header.count(name) > 1]:
                    raise UserError(f"{file.place(line)} names two columns {repeated[0]!r}. Rename one.")
            elif header and len(cells) == len(header):
                lines = reader.line_num + 1 - line
                if source.quoting is None and delimiter == "\t" and _could_be_rows(cells, lines):
                    raise UserError(
                        f"{file.place(line)}: a quote opens a cell of {lines} lines, and each looks like a row. "
                        "Set data.quoting=false if quotes are part of the text, or true if this is one cell."
                    )
                yield line, dict(zip(header, cells, strict=True))
            elif header and any(map(str.strip, cells)):
                raise UserError(
                    f"{file.place(line)} has {len(cells)} cells, but the header has {len(header)}: {header!r:.300}. "
                    f"Quote cells that hold {delimiter!r}, or set data.delimiter if that is not the one."
                )
            elif header:
                yield line, None
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{file.place(line)} has a stray or unclosed quote ({error}). Inside a quoted cell, write " as "". '
            "If quotes are part of the text, set data.quoting=false. "
            f"If {delimiter!r} is not what separates the cells, set data.delimiter."
        ) from error


def _could_be_rows(cells: list[str], lines: int) -> bool:
    return lines > 1 and len(cells) > 1 and "\t".join(cells).count("\t") == lines * (len(cells) - 1)


def _columns(file: DataFile, source: SourceConfig) -> Rows:
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        with file.open() as stream:
            if file.format == ".parquet":
                table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                names = table.schema_arrow.names
                batches = table.iter_batches(256, columns=list({*names} & {*fields_of(source)}), use_threads=False)
            elif stream.peek(6).startswith(b"ARROW1"):  # Arrow's two layouts share one extension
                table = ipc.open_file(stream)
                names, batches = table.schema.names, map(table.get_batch, range(table.num_record_batches))
            else:
                batches = ipc.open_stream(stream)
                names = batches.schema.names
            used, blank = [name for name in names if name in fields_of(source)], dict.fromkeys(names)
            slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
            yield from enumerate(
                (blank | _without_nulls(row) for each in slices for row in each.select(used).to_pylist()), 1
            )
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{file.path} cannot be read: {first_line(error)}") from error


def _without_nulls(value: Any) -> Any:
    """In a column of objects, each has every field that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


TABLES: dict[str, Callable[[DataFile, SourceConfig], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": partial(_delimited, ","),
    ".tsv": partial(_delimited, "\t"),
    ".parquet": _columns,
    ".arrow": _columns,
}
