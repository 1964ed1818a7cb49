"""Where documents come from: files, the hub, a prepared folder, or Python's own documentation."""

import glob
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Protocol

from ...conf.schema import DataConfig, SourceConfig
from ...model.errors import UserError, blaming, first_line
from ..folder import holds_run
from .cache import Cache, digest, stamps
from .corpus import is_prepared
from .documents import Document, LongText, documents_in
from .readers import NOT_READ, DataFile

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
# What lies beside the tables of a data set, and is no part of it.
ABOUT_A_DATA_SET = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?|(state|dataset_infos?|dataset_dict)\.json|_success")


class Source(Protocol):
    def identity(self, cache: Cache) -> Any:
        """Changes whenever the documents may have."""
        ...

    def documents(self) -> Iterator[Document | None]:
        """None for each empty one."""
        ...

    def share_read(self) -> float | None: ...


class Files:
    def __init__(self, paths: list[Path], settings: SourceConfig) -> None:
        self.paths = paths
        self.settings = settings
        self._progress = 0, 1, None  # bytes in the files that are done, bytes in all, and the file being read

    def identity(self, cache: Cache) -> Any:
        formats = digest(*(DataFile(path).format for path in self.paths))
        return [cache.content_of(self.paths), formats, _reading(self.settings)]

    def documents(self) -> Iterator[Document | None]:
        before, done = stamps(self.paths), 0
        total = max(sum(size for _, size, *_ in before), 1)
        for path, (_, size, *_) in zip(self.paths, before, strict=True):
            file = DataFile(path)
            self._progress = done, total, file
            if file.is_table or self.settings.per_line:
                yield from documents_in(file.rows(self.settings), self.settings, file.place)
            else:
                yield LongText(file.blocks())
            done += size
        for old, new in zip(before, stamps(self.paths), strict=True):
            if old != new:
                raise UserError(f"{old[0]} changed while it was being read. Run again once it is complete.")

    def share_read(self) -> float | None:
        done, total, file = self._progress
        return (done + (file.bytes_read if file else 0)) / total


class DataSet:
    """One that `datasets` knows by its config and split: on the hub, or a copy of such a repository."""

    def __init__(self, settings: SourceConfig, files: list[Path]) -> None:
        assert settings.path
        self.settings, self.files = settings, files
        self.name, _, self.revision = (
            (str(Path(settings.path).expanduser()), "", "") if files else settings.path.partition("@")
        )

    def identity(self, cache: Cache) -> Any:
        self.revision = "" if self.files else self._commit(cache)
        return [self.revision or cache.content_of(self.files), _reading(self.settings)]

    def _commit(self, cache: Cache) -> str:
        """When the hub cannot be reached, the one that it named last time."""
        from huggingface_hub import dataset_info

        try:
            commit = dataset_info(self.name, revision=self.revision or None, timeout=20).sha
        except Exception as error:  # from the hub, its client or the network
            if known := cache.recall(self.settings.path):
                return known
            raise UserError(f"it matches no file, and the hub gives no such data set: {first_line(error)}") from error
        return cache.remember(self.settings.path, str(commit))

    def documents(self) -> Iterator[Document | None]:
        return documents_in(enumerate(self._rows(), 1), self.settings, lambda number: f"row {number}")

    def _rows(self) -> Iterator[Any]:
        import datasets
        import datasets.config

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request that tells a server what is being loaded
        options: dict[str, Any] = {"split": self.settings.split, "revision": self.revision or None, "streaming": True}
        try:
            rows: Any = datasets.load_dataset(self.name, self.settings.config, **options)
            yield from rows.decode(False)  # images and sound stay as they are
        except Exception as error:  # from `datasets`, any of its readers or the network
            raise UserError(f"`datasets` cannot read it: {' '.join(str(error).split()):.600}") from error

    def share_read(self) -> float | None:
        return None


class PythonDocs:
    """Real text that needs no download: this Python's help topics and the top level of its standard library."""

    def identity(self, cache: Cache) -> Any:
        return digest(*self.documents())

    def documents(self) -> Iterator[str]:
        from pydoc_data.topics import topics

        yield from topics.values()
        for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            yield module.read_text(encoding="utf-8")

    def share_read(self) -> float | None:
        return None


Opened = Source | Path  # a path is a prepared folder


def training_sources(config: DataConfig) -> dict[str, Opened]:
    """By the setting that names each. This finds and checks the files, and reads none."""
    held_out = validation_source(config)
    if config.path is None and not config.mix:
        return {"the default text": PythonDocs()}
    named = {f"data.mix[{index}].path={each.path}": each for index, each in enumerate(config.mix)}
    excluded = {path.resolve() for source in held_out.values() if isinstance(source, Files) for path in source.paths}
    sources = {}
    for label, settings in (named or {f"data.path={config.path}": config}).items():
        source = sources[label] = _open(label, settings, "train", config)
        if isinstance(source, Files):
            # As with data.path=books data.val_path=books/val.txt. To give the very same files twice is a choice.
            source.paths = [path for path in source.paths if path.resolve() not in excluded] or source.paths
            if (settings.prompt_field or settings.messages_field) and not _has_tables(source.paths):
                raise UserError(f"{label} is plain text, which has no fields. Name a table's file .jsonl, .csv, ...")
    return sources


def validation_source(config: DataConfig) -> dict[str, Opened]:
    """Empty if a part of the training data is to be held out."""
    if config.val_path is None and config.val_split is None:
        return {}
    path = config.path if config.val_path is None else config.val_path
    label = f"data.val_split={config.val_split}" if config.val_path is None else f"data.val_path={path}"
    same_data_set = path == config.path or not _matches(path or "")
    settings = replace(
        config, mix=[], path=path or "", split=config.val_split, config=config.config if same_data_set else None
    )
    source = _open(label, settings, "validation", config)
    if isinstance(source, Files) and not _has_tables(source.paths):
        source.settings = SourceConfig(per_line=config.per_line)  # as when one fine-tunes on pairs, and watches text
    return {label: source}


def _open(label: str, settings: SourceConfig, default_split: str, config: DataConfig) -> Opened:
    path = settings.path or ""
    given, matches = Path(path).expanduser(), _matches(path)
    if matches == [given] and is_prepared(given):
        return given
    with blaming(label):
        cache = Path(config.cache_dir).expanduser().resolve()
        files = sorted({file for match in matches for file in _files_in(match, cache)})
    by_split = replace(settings, split=settings.split or default_split)
    if not matches and HUB_ID.fullmatch(path) and not given.parent.exists() and not _names_a_file(given):
        return DataSet(by_split, [])
    if not files:
        nearby = sorted(entry.name for entry in given.parent.glob("[!.]*"))[:10]
        hint = f" {given.parent.resolve()} holds: {', '.join(nearby)}." if nearby else ""
        raise UserError(f"{label} matches no file. Give a file, a folder, a glob or a hub id (owner/name).{hint}")
    if settings.config or settings.split:
        if not given.is_dir():
            raise UserError(f"{label} has no configs or splits. Only a data set on the hub, or its folder, has those.")
        return DataSet(by_split, files)
    if len(files) > 1 and _has_tables(files):
        files = [file for file in files if not ABOUT_A_DATA_SET.fullmatch(file.name.lower())] or files
    for file in files:
        if DataFile(file).format in NOT_READ:
            raise UserError(f"{label}: {file} is not read. Unpack it, or save it as text, JSON Lines, CSV or Parquet.")
    return Files(files, settings)


def _matches(path: str) -> list[Path]:
    given = Path(path).expanduser()
    return [] if not path else [given] if given.exists() else list(map(Path, glob.glob(str(given), recursive=True)))


def _files_in(match: Path, cache: Path) -> Iterator[Path]:
    """Without hidden files, or the folders that shardline writes."""
    if match.is_file():
        yield match
    elif not match.is_dir():
        raise UserError(f"{match} is a pipe, a device or a broken link. Give regular files, which can be read again.")
    elif match.resolve() != cache and not holds_run(match) and not is_prepared(match):
        try:
            entries = [entry for entry in match.iterdir() if not entry.name.startswith(".")]
        except OSError as error:
            raise UserError(f"{match} cannot be read: {error.strerror}.") from error
        for entry in entries:
            yield from _files_in(entry, cache)


def _names_a_file(path: Path) -> bool:
    return DataFile(path).is_table or DataFile(path).format in (".txt", ".md", *NOT_READ)


def _has_tables(paths: list[Path]) -> bool:
    return any(DataFile(path).is_table for path in paths)


def _reading(settings: SourceConfig) -> dict[str, Any]:
    return {each.name: getattr(settings, each.name) for each in fields(SourceConfig) if each.name != "path"}
