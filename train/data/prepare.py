"""From a source to its corpus in the cache."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ...model.errors import UserError, blaming
from .cache import Cache, digest
from .corpus import FORMAT, Corpus, Encoded, Reader, write_corpus
from .encode import encode
from .sources import Opened, Source
from .tokenizer import Tokenizer

SECONDS_BETWEEN_LINES = 30


def prepare(label: str, source: Opened, tokenizer: Tokenizer, cache: Cache, reader: Reader) -> Corpus:
    with blaming(label):
        if isinstance(source, Path):
            return _prepared(source, tokenizer, reader)

        def write(folder: Path) -> None:
            print(f"Tokenising {label}", flush=True)
            stream = _showing_progress(encode(source.documents(cache), tokenizer, reader), source)
            write_corpus(folder, stream, tokenizer, reader, source.settings.prompt_prefix)

        key = FORMAT, source.identity(cache), tokenizer.rules(), tokenizer.parse_special_tokens, reader
        corpus = Corpus(cache.entry(cache.recall(key) or digest(key, tokenizer.chat_template), write))
        if not corpus.summary.has_replies:
            cache.remember(key, corpus.folder.name)  # it serves with any chat template
        return corpus


def _prepared(folder: Path, tokenizer: Tokenizer, reader: Reader) -> Corpus:
    corpus = Corpus(folder)
    if (corpus.summary.for_encoder, corpus.summary.features) != reader:
        raise UserError("it was prepared for another kind of model. Prepare it again with this run's.")
    if corpus.summary.tokenizer != tokenizer.fingerprint:
        raise UserError("it was prepared with another tokenizer. Prepare it again with this run's.")
    if corpus.summary.has_replies and corpus.summary.chat_template != tokenizer.chat_template:
        own = folder / "tokenizer/chat_template.jinja" if corpus.summary.chat_template else "none"
        raise UserError(f"it was prepared with another chat template. To use that, set data.chat_template={own}")
    return corpus


def _showing_progress(stream: Iterable[Encoded], source: Source) -> Iterator[Encoded]:
    """A bar on a terminal, and a line now and then in a log."""
    console, tokens, last_line = Console(), 0, time.monotonic()
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    # With no thread to refresh it, since the workers are forked meanwhile.
    with Progress(*columns, auto_refresh=False, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        for encoded in stream:
            yield encoded
            tokens += len(encoded.tokens)
            status, share, waited = f"{tokens:,} tokens", source.share_read(), time.monotonic() - last_line
            if waited >= (0.1 if console.is_terminal else SECONDS_BETWEEN_LINES):
                last_line += waited
                bar.update(task, description=status, completed=share, total=share and 1, refresh=True)
                if not console.is_terminal:
                    print(status + (f", {share:.0%}" if share else ""), flush=True)
