"""From the settings to their sources. This finds and checks files, and reads none."""

import glob
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from ...conf.schema import DataConfig, SourceConfig
from ...model.errors import UserError, blaming
from ..folder import holds_run
from .cache import reading
from .corpus import Corpus, is_prepared
from .readers import DataFile
from .sources import AlignedFiles, Files, HubFiles, Opened, PythonDocs, data_files, files_of_split

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


def training_sources(config: DataConfig) -> dict[str, Opened]:
    """By the setting that names each, and without the files that validate."""
    validation = validation_source(config)
    if config.mix:
        mix = (replace(each, prompt_prefix=each.prompt_prefix or config.prompt_prefix) for each in config.mix)
        named = {f"data.mix[{index}].path={each.path}": each for index, each in enumerate(mix)}
    elif config.path is not None:
        has_splits = config.val_split and config.val_path in (None, config.path)
        named = {f"data.path={config.path}": replace(config, split=config.split or ("train" if has_splits else None))}
    else:
        return {"the default text": PythonDocs()}
    sources = {label: _open(label, settings, "train", config.cache_dir) for label, settings in named.items()}
    local = {label: source for label, source in sources.items() if isinstance(source, Files)}
    for label, source in local.items():
        if source.settings.names_fields and not source.has_tables:
            raise UserError(f"{label} is plain text, which has no fields. Name a table's file .jsonl, .csv, ...")
    if validation is None:
        _require_apart(local)
    elif isinstance(validation[1], Files):
        sources |= {label: _without(validation[1], label, each, len(sources)) for label, each in local.items()}
    return sources


def validation_source(config: DataConfig) -> tuple[str, Opened] | None:
    """With the setting that names it. None if a part of the training data is to be held out."""
    path = config.path if config.val_path is None and config.val_split else config.val_path
    if path is None:
        return None
    label = f"data.val_split={config.val_split}" if config.val_path is None else f"data.val_path={path}"
    has_splits = not _matches(path) or (path == config.path and (config.config or config.split))
    split = config.val_split or ("validation" if has_splits and _may_have_splits(path) else None)
    settings = replace(config, mix=[], path=path, val_path=path, split=split, config=config.config if split else None)
    if config.val_target_path is not None:
        settings = SourceConfig(path, target_path=config.val_target_path, prompt_prefix=config.prompt_prefix)
    settings = replace(settings, target_path=config.val_target_path)
    source = _open(label, settings, "validation", config.cache_dir)
    if type(source) is Files and not source.has_tables:  # as when one fine-tunes on pairs, and watches a text
        return label, Files(source.paths, SourceConfig(per_line=config.per_line))
    return label, source


def _without(validation: Files, label: str, source: Files, sources: int) -> Files:
    held_out = validation.real_paths()
    if sources == 1 and source.real_paths() == held_out:
        return source  # to give the very same files twice is a choice
    if isinstance(source, AlignedFiles) and not source.real_paths() & held_out:
        return source
    if type(source) is Files and (remaining := [path for path in source.paths if path.resolve() not in held_out]):
        return Files(remaining, source.settings)
    raise UserError(f"All of {label} is in the validation data too. Give data.val_path only the files to hold out.")


def _require_apart(sources: dict[str, Files]) -> None:
    """Or one would train on what another holds out."""
    for (label, one), (other_label, other) in combinations(((k, v.real_paths()) for k, v in sources.items()), 2):
        if one != other and one & other:
            raise UserError(f"{label} and {other_label} share {min(one & other)}. Separate them, or set data.val_path.")


def _open(label: str, settings: SourceConfig, default_split: str, cache_dir: str) -> Opened:
    path = settings.path or ""
    given, matches = Path(path).expanduser(), _matches(path)
    if settings.target_path is not None:
        files = [given, Path(settings.target_path).expanduser()]
        for file in files:
            if not file.is_file() or DataFile(file).is_table:
                raise UserError(f"{label} and its targets must be two text files, and {file} is none.")
        return AlignedFiles(data_files(files), settings)
    if matches == [given] and is_prepared(given):
        with blaming(label):
            Corpus(given).require_prefix(settings.prompt_prefix)
        return given
    with blaming(label):
        if _may_have_splits(path) and (settings.config or settings.split or not matches):
            settings = replace(settings, split=settings.split or default_split)
            if not matches:
                return HubFiles(settings)
            return Files(data_files(list(map(Path, files_of_split(str(given), settings)))), settings)
        cache = Path(cache_dir).expanduser().resolve()
        files = data_files(sorted({file for match in matches for file in _files_in(match, cache)}))
    if not files:
        nearby = sorted(entry.name for entry in given.parent.glob("[!.]*"))[:10]
        hint = f" {given.parent.resolve()} holds: {', '.join(nearby)}." if nearby else ""
        raise UserError(f"{label} matches no file. Give a file, a folder, a glob or a hub id (owner/name).{hint}")
    if settings.config or settings.split:
        raise UserError(f"{label}: {path} has no configs or splits. Only a data set on the hub, or its folder, has.")
    return Files(files, settings)


def _may_have_splits(path: str) -> bool:
    """A folder, or what looks like a hub id and not like a mistyped file."""
    given = Path(path).expanduser()
    if path and given.exists():
        return given.is_dir()
    return bool(HUB_ID.fullmatch(path)) and not given.parent.exists() and not DataFile(given).has_known_name


def _matches(path: str) -> list[Path]:
    given = Path(path).expanduser()
    return [] if not path else [given] if given.exists() else list(map(Path, glob.glob(str(given), recursive=True)))


def _files_in(match: Path, cache: Path) -> Iterator[Path]:
    """Without hidden files, runs, or prepared data."""
    if match.is_file():
        yield match
    elif not match.is_dir():
        raise UserError(f"{match} is a pipe, a device or a broken link. Give regular files, which can be read again.")
    elif match.resolve() != cache and not holds_run(match) and not is_prepared(match):
        with reading():
            entries = [entry for entry in match.iterdir() if not entry.name.startswith(".")]
        for entry in entries:
            yield from _files_in(entry, cache)
