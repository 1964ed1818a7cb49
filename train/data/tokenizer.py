"""Text to token ids and back."""

import hashlib
from pathlib import Path
from typing import Protocol

import numpy as np

from ...model.errors import UserError


class Tokenizer(Protocol):
    size: int
    eos: int
    fingerprint: str  # changes when any text would get other ids

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """With a BOS token if the tokenizer has the habit, and never an EOS."""
        ...

    def decode(self, ids: list[int]) -> str: ...

    def save(self, folder: Path) -> None: ...


class ByteTokenizer:
    size = 257
    eos = 256
    fingerprint = "bytes"

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token != self.eos).decode(errors="replace")

    def save(self, folder: Path) -> None:
        """There is nothing to keep."""


class HuggingFaceTokenizer:
    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(Path(name).expanduser(), trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(
                f"data.tokenizer={name} cannot be loaded. Give `bytes`, a Hugging Face id or a tokenizer's folder. "
                f"({str(error).splitlines()[0]})"
            ) from error
        if self._tokenizer.eos_token_id is None:
            raise UserError(f"data.tokenizer={name} has no token to end a document with. Give it an eos_token.")
        self.size = max(self._tokenizer.get_vocab().values()) + 1
        self.eos = self._tokenizer.eos_token_id
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True  # "<|endoftext|>" in a document is text like any other
        self.fingerprint = hashlib.sha256(f"{self.eos} {self._backend.to_str()}".encode()).hexdigest()[:16]

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = (encoding.ids for encoding in self._backend.encode_batch_fast(texts))
        return [np.array(ids[:-1] if ids[-1:] == [self.eos] else ids, dtype=np.uint32) for ids in encoded]

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids)

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)


def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(name)
