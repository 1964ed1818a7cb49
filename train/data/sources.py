"""Where documents come from: files, the hub, or Python's own documentation."""

import re
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from itertools import zip_longest
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

from ...conf.schema import SourceConfig
from ...model.errors import UserError, first_line, listing
from .cache import Cache, digest, stamps
from .documents import Document, LongText, Pair, documents_in, with_prefix
from .readers import NOT_READ, PROSE, DataFile

# What lies beside the tables of a data set, and is no part of it.
ABOUT_A_DATA_SET = re.compile(
    r"(readme|licen[cs]e)([-_]\w+)?(\.md|\.txt)?|(state|dataset_infos?|dataset_dict)\.json|cache-\w+\.arrow|_success"
)


class Source(Protocol):
    settings: SourceConfig

    def identity(self, cache: Cache) -> Any:
        """Changes whenever the documents may have."""
        ...

    def documents(self, cache: Cache) -> Iterator[Document | None]:
        """None for each empty one."""
        ...

    def share_read(self) -> float | None: ...


type Opened = Source | Path  # a path is a prepared folder


class Files:
    def __init__(self, paths: list[Path], settings: SourceConfig) -> None:
        self.paths = paths
        self.settings = settings
        self._progress = 0, 1, None  # bytes in the files that are done, bytes in all, and the file being read

    @property
    def has_tables(self) -> bool:
        return any(DataFile(path).is_table for path in self.paths)

    def real_paths(self) -> set[Path]:
        return {path.resolve() for path in self.paths}

    def identity(self, cache: Cache) -> Any:
        formats = digest(*(DataFile(path).format for path in self.paths))
        return [cache.content_of(self.paths), formats, _reading(self.settings)]

    def documents(self, cache: Cache) -> Iterator[Document | None]:
        before, done = stamps(self.paths), 0
        total = max(sum(size for _, size, *_ in before), 1)
        for path, (_, size, *_) in zip(self.paths, before, strict=True):
            file = DataFile(path)
            self._progress = done, total, file
            yield from _documents_of(file, self.settings)
            done += size
        _require_unchanged(before, self.paths)

    def share_read(self) -> float | None:
        done, total, file = self._progress
        return (done + (file.bytes_read if file else 0)) / total


class AlignedFiles(Files):
    """Two text files, in which each line of the second answers that line of the first."""

    def documents(self, cache: Cache) -> Iterator[Document | None]:
        (sources, targets), before = map(DataFile, self.paths), stamps(self.paths)
        self._progress = 0, max(before[0][1], 1), sources
        for number, lines in enumerate(zip_longest(sources.counted_lines(), targets.counted_lines()), 1):
            source, target = (line or "" for line in lines)
            if None in lines and (source + target).strip():
                longer, shorter = (sources, targets) if lines[0] else (targets, sources)
                raise UserError(f"{longer.place(number)} has no counterpart: {shorter.path} has fewer lines.")
            pair = Pair(source, target, sources.place(number)) if source.strip() and target.strip() else None
            yield with_prefix(pair, self.settings.prompt_prefix)
        _require_unchanged(before, self.paths)


class HubFiles:
    """Those of one split of a data set on the hub. Each is downloaded when its turn comes."""

    def __init__(self, settings: SourceConfig) -> None:
        self.settings = settings
        self.name, _, self.revision = (settings.path or "").partition("@")
        self._share = 0.0

    def identity(self, cache: Cache) -> Any:
        """By its commit. When the hub cannot be reached, that is the one that it named last."""
        from huggingface_hub import dataset_info

        try:
            commit = dataset_info(self.name, revision=self.revision or None, timeout=20).sha
        except Exception as error:  # from the hub, its client or the network
            if not (commit := cache.recall(self.settings.path)):
                raise UserError(f"it matches no file, and the hub gives no such set: {first_line(error)}") from error
        return [cache.remember(self.settings.path, str(commit)), _reading(self.settings)]

    def documents(self, cache: Cache) -> Iterator[Document | None]:
        from huggingface_hub import hf_hub_download

        commit = cache.recall(self.settings.path)
        urls = files_of_split(self.name, self.settings, commit)
        names = data_files([Path(unquote(url).partition(f"@{commit}/")[2]) for url in urls])
        for done, name in enumerate(names):
            self._share = done / len(names)
            with _explaining(f"{name} cannot be downloaded"):
                file = hf_hub_download(self.name, str(name), repo_type="dataset", revision=commit)
            yield from _documents_of(DataFile(Path(file)), self.settings)

    def share_read(self) -> float | None:
        return self._share


class PythonDocs:
    """Real text that needs no download: this Python's help topics and the top level of its standard library."""

    settings = SourceConfig()

    def identity(self, cache: Cache) -> Any:
        return digest(*self.documents(cache))

    def documents(self, cache: Cache) -> Iterator[str]:
        from pydoc_data.topics import topics

        yield from topics.values()
        for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            yield module.read_text(encoding="utf-8")

    def share_read(self) -> float | None:
        return None


def files_of_split(data_set: str, settings: SourceConfig, revision: str | None = None) -> list[str]:
    """`datasets` knows which they are, from the data set's card or the files' names."""
    import datasets
    import datasets.config

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request that tells a further server what is being loaded
    with _explaining("`datasets` cannot open it"):
        splits = datasets.load_dataset_builder(data_set, settings.config, revision=revision).config.data_files or {}
    if settings.split not in splits:
        raise UserError(f"it has no split {settings.split}. Choose from: {listing(splits)}.")
    return list(splits[str(settings.split)])


def data_files(paths: list[Path]) -> list[Path]:
    """Without a data set's notes. Refuses whatever else would be trained on by mistake."""
    files = list(map(DataFile, paths))
    tables = len(files) > 1 and any(file.is_table for file in files)
    if tables:
        files = [file for file in files if not ABOUT_A_DATA_SET.fullmatch(file.path.name.lower())]
    for file in files:
        if file.format in NOT_READ:
            raise UserError(f"{file.path} is not read. Unpack it, or save it as text, JSON Lines, CSV or Parquet.")
        if tables and not file.is_table and file.format not in PROSE:
            raise UserError(f"it holds tables, and also {file.path}. Say which files you mean with a glob.")
    return [file.path for file in files]


def _require_unchanged(before: list[tuple[str, int, int, int]], paths: list[Path]) -> None:
    for old, new in zip(before, stamps(paths), strict=True):
        if old != new:
            raise UserError(f"{old[0]} changed while it was being read. Run again once it is complete.")


def _documents_of(file: DataFile, settings: SourceConfig) -> Iterator[Document | None]:
    if file.is_table or settings.per_line:
        yield from documents_in(file.rows(settings), settings, file.place)
    else:
        yield LongText(file.blocks())


def _reading(settings: SourceConfig) -> dict[str, Any]:
    reading = {each.name: getattr(settings, each.name) for each in fields(SourceConfig) if each.name != "path"}
    return reading | {"target_path": settings.target_path is not None}


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # from `datasets`, the hub's client or the network
        raise UserError(f"{failure}: {' '.join(str(error).split()):.600}") from error
