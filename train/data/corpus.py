"""A prepared folder: documents as one stream of tokens, memory-mapped."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ...model.errors import UserError
from ..disk import write_files
from .tokenizer import Tokenizer, load_kept

FORMAT = 1
SUMMARY = "shardline_corpus.json"


class Reader(NamedTuple):
    """What the tokens depend on of the model."""

    has_encoder: bool = False  # in front of a decoder
    features: int = 0


class Encoded(NamedTuple):
    """A stretch of the stream."""

    tokens: np.ndarray
    ends: np.ndarray  # for each document that ends here, the offset after it
    targets: np.ndarray | None  # whether each token is one. None for text, where all are but a document's first
    skipped: int
    frames: np.ndarray | None = None  # [tokens, features]. A source has a token, 0, for each of its frames


@dataclass
class Summary:
    dtype: str
    tokenizer: str  # its fingerprint
    chat_template: str | None
    format: int = FORMAT
    has_replies: bool = False
    for_encoder: bool = False  # each prompt is a source, which ends in an EOS and has no chat template
    features: int = 0
    prompt_prefix: str = ""
    documents: int = 0
    tokens: int = 0
    targets: int = 0
    skipped: int = 0
    unknown: int = 0  # tokens
    fingerprint: str = ""  # of the tokens, ends and targets, however they were made and stored


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            written = json.loads((folder / SUMMARY).read_bytes())
            if written["format"] > FORMAT:
                raise UserError(f"{folder} was prepared by a later shardline. Upgrade, or prepare it again.")
            summary = self.summary = Summary(**written)
            self.tokens = map_array(folder / "tokens.bin", summary.dtype, summary.tokens)
            self.ends = map_array(folder / "ends.bin", "<i8", summary.documents)
            self.targets = map_array(folder / "targets.bin", "?", summary.tokens) if summary.has_replies else None
            frames = summary.tokens, summary.features
            self.frames = map_array(folder / "frames.bin", "<f4", frames) if summary.features else None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder} is damaged ({error}). Delete it, and prepare it again.") from error

    def tokenizer(self) -> Tokenizer:
        return load_kept(self.folder / "tokenizer")

    def require_prefix(self, prefix: str) -> None:
        """Or validation and `generate` would use another one than training."""
        own = self.summary.prompt_prefix
        if self.summary.has_replies and prefix != own:
            raise UserError(f"it was prepared with data.prompt_prefix={own!r}. Set that, or prepare it again.")

    def start_of(self, document: int) -> int:
        return int(self.ends[document - 1]) if document else 0


def is_prepared(folder: Path) -> bool:
    return (folder / SUMMARY).is_file()


def map_array(file: Path, dtype: str, length: int | tuple[int, int]) -> np.ndarray:
    return np.asarray(np.memmap(file, dtype, "r", shape=length))  # a plain array is quicker to slice


def write_corpus(folder: Path, stream: Iterable[Encoded], tokenizer: Tokenizer, reader: Reader, prefix: str) -> None:
    summary = Summary("<u2" if tokenizer.size <= 2**16 else "<u4", tokenizer.fingerprint, tokenizer.chat_template)
    (summary.for_encoder, summary.features), summary.prompt_prefix = reader, prefix
    hashes = {name: xxhash.xxh3_64() for name in ["tokens", "ends", "targets"] + ["frames"] * bool(reader.features)}
    with ExitStack() as stack:
        files = {name: stack.enter_context(open(folder / f"{name}.bin", "wb")) for name in hashes}
        for tokens, ends, targets, skipped, frames in stream:
            arrays = tokens.astype(summary.dtype), (ends + summary.tokens).astype("<i8"), targets, frames
            for name, array in zip(hashes, arrays, strict=False):
                if array is not None:
                    files[name].write(array.data)
                    hashes[name].update(array.data)
            summary.has_replies |= targets is not None
            summary.documents += len(ends)
            summary.tokens += len(tokens)
            summary.targets += len(tokens) - len(ends) if targets is None else int(targets.sum())
            summary.skipped += skipped
            if tokenizer.unknown is not None:
                summary.unknown += int(((tokens[targets] if reader.features else tokens) == tokenizer.unknown).sum())
    if not summary.targets:
        raise UserError("it holds nothing to learn: every file or row is empty, or a conversation with no reply.")
    summary.fingerprint = xxhash.xxh3_64_hexdigest(b"".join(each.digest() for each in hashes.values()))
    write_files(folder / "tokenizer", tokenizer.kept_files())
    (folder / SUMMARY).write_text(json.dumps(asdict(summary), indent=2))
