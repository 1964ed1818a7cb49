"""Documents as one stream of tokens on disk, prepared once and memory-mapped."""

import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from ...model.errors import UserError
from .sources import Source
from .tokenizer import Tokenizer

FORMAT = 1
BATCH_CHARACTERS = 2**22


class Corpus:
    """`tokens` holds each document and an EOS after it. `ends` holds the offset after each of those EOS."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.fingerprint = folder.name
        self.tokens = np.memmap(folder / "tokens.bin", dtype=_token_dtype(tokenizer), mode="r")
        self.ends = np.memmap(folder / "ends.bin", dtype="<i8", mode="r")


def prepare(key: str, source: Source, tokenizer: Tokenizer, cache_dir: str) -> Corpus:
    """Safe for any number of ranks and jobs at once: one writes, and the others wait for it."""
    name = hashlib.sha256(f"{FORMAT} {source.fingerprint()} {tokenizer.fingerprint}".encode()).hexdigest()[:24]
    folder = Path(cache_dir).expanduser() / name
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    _write(key, source, tokenizer, folder)
    except OSError as error:
        raise UserError(
            f"Cannot write tokens to data.cache_dir={cache_dir}: {error.strerror}. Choose another."
        ) from error
    return Corpus(folder, tokenizer)


def _write(key: str, source: Source, tokenizer: Tokenizer, folder: Path) -> None:
    print(f"Tokenising {key} into {folder}", flush=True)
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    dtype, written = _token_dtype(tokenizer), 0
    with open(partial / "tokens.bin", "wb") as tokens, open(partial / "ends.bin", "wb") as ends:
        for texts in _batches(source.documents()):
            for ids in tokenizer.encode(texts):
                tokens.write(np.concatenate([ids, [tokenizer.eos]], dtype=dtype, casting="unsafe").data)
                written += len(ids) + 1
                ends.write(written.to_bytes(8, "little"))
    if not written:
        raise UserError(f"{key} holds no text: its files are empty.")
    partial.rename(folder)


def _batches(documents: Iterator[str]) -> Iterator[list[str]]:
    batch, characters = [], 0
    for text in documents:
        batch.append(text)
        characters += len(text)
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _token_dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<u4"
