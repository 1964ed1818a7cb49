"""Text to token ids and back."""

import json
import tempfile
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ...model.errors import UserError, first_line
from ..hub import read_json

END_OF_TEXT = "<|endoftext|>"  # in the tokenizers that we make
GENERATION_CONFIG = "generation_config.json"


class Tokenizer(ABC):
    size: int
    eos: int
    start: list[int]  # what every document begins with: a BOS, or nothing
    fingerprint: str  # of the vocabulary, which gives weights their meaning
    generation: dict[str, Any]  # the generation config that came with it
    mask: int | None = None  # what hides a token from an encoder
    unknown: int | None = None  # what stands for text that the vocabulary lacks
    chat_template: str | None = None
    parse_special_tokens = False  # otherwise "<|endoftext|>" in a user's text is text like any other

    @abstractmethod
    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Adds no BOS or EOS."""

    @abstractmethod
    def decode(self, ids: list[int], special: bool = False) -> str:
        """Special tokens are left out, unless asked for."""

    @abstractmethod
    def rules(self) -> str:
        """Changes when any text would get other ids."""

    @cached_property
    @abstractmethod
    def huggingface(self) -> Any:
        """As a tokenizer of transformers, which takes seconds to import."""

    def framed(self, ids: np.ndarray, first: bool = True, last: bool = True) -> list[np.ndarray]:
        """With one BOS if it is the `first` part of its document, and one EOS if the `last`."""
        start, eos = self._frame
        if self.parse_special_tokens:
            first = first and not np.array_equal(ids[: len(start)], start)
            last = last and not np.array_equal(ids[-1:], eos)
        return [start] * first + [ids] + [eos] * last

    @cached_property
    def _frame(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.start, np.uint32), np.array([self.eos], np.uint32)

    def files(self) -> dict[str, bytes]:
        """Those of a folder that AutoTokenizer loads."""
        named = self.huggingface.chat_template  # a tokenizer may have several, for tools and the like
        if not (isinstance(named, dict) and named.get("default") == self.chat_template):
            self.huggingface.chat_template = self.chat_template
        with tempfile.TemporaryDirectory() as folder:
            self.huggingface.save_pretrained(folder)
            files = {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*.*")}
        config = json.loads(files["tokenizer_config.json"])
        if config["tokenizer_class"] == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"  # the name that transformers 4 knows too
        written = {"tokenizer_config.json": config, GENERATION_CONFIG: self.generation}
        return files | {name: json.dumps(content, indent=2).encode() for name, content in written.items()}

    def with_mask(self) -> "Tokenizer":
        if self.mask is not None:
            return self
        self.huggingface.add_special_tokens({"mask_token": "[MASK]"})
        return HuggingFaceTokenizer(self.huggingface, self.generation)

    def kept_files(self) -> dict[str, bytes]:
        """Those from which `load_kept` makes this tokenizer again."""
        return self.files()


class ByteTokenizer(Tokenizer):
    size = 257
    eos = 256
    fingerprint = "bytes"

    def __init__(self) -> None:
        self.start, self.generation = [], {}

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        if self.parse_special_tokens:
            return _encode(self.huggingface.backend_tokenizer, texts)
        return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]

    def decode(self, ids: list[int], special: bool = False) -> str:
        return bytes(token for token in ids if token != self.eos).decode(errors="replace")

    def rules(self) -> str:
        return "bytes"

    @cached_property
    def huggingface(self) -> Any:
        from tokenizers.models import BPE
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        backend = byte_level(BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, merges=[]))
        backend.add_special_tokens([END_OF_TEXT])
        return wrap(backend)

    def kept_files(self) -> dict[str, bytes]:
        return {"chat_template.jinja": self.chat_template.encode()} if self.chat_template else {}


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, loaded: Any, generation: dict[str, Any]) -> None:
        eos = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
        if eos is None:
            raise UserError("its tokenizer has no token to end a document with. Give it an eos_token.")
        self._loaded, self._backend, self.generation = loaded, loaded.backend_tokenizer, generation
        self._backend.no_truncation()
        self._backend.no_padding()
        vocabulary = sorted((number, token) for token, number in loaded.get_vocab().items())
        self.size, self.eos, self.mask = vocabulary[-1][0] + 1, eos, loaded.mask_token_id
        self.fingerprint = xxhash.xxh3_64_hexdigest(json.dumps([self.eos, vocabulary]).encode())
        sample = self._backend.encode("a")
        self.start = sample.ids[: [*sample.sequence_ids, 0].index(0)]
        self.unknown = None if loaded.unk_token_id in (eos, *self.start) else loaded.unk_token_id
        templates = loaded.chat_template
        self.chat_template = templates.get("default") if isinstance(templates, dict) else templates

    @classmethod
    def load(cls, name: str) -> "HuggingFaceTokenizer":
        from transformers import AutoTokenizer

        advice = "Set data.tokenizer to `bytes`, `bpe`, a hub id or a tokenizer's folder."
        try:
            loaded = AutoTokenizer.from_pretrained(Path(name).expanduser(), trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain ones
            raise UserError(f"no tokenizer can be loaded from it. {advice} ({first_line(error)})") from error
        # From a model's folder without a vocabulary, transformers makes a tokenizer of nothing but special tokens.
        if not loaded.is_fast or len(loaded) <= len(loaded.get_added_vocab()) + 1:
            raise UserError(f"it has no tokenizer.json. {advice}")
        # Without a generation config, transformers takes the end tokens from the model's.
        ends = {key: ids for key, ids in (read_json(name, "config.json") or {}).items() if key == "eos_token_id"}
        return cls(loaded, read_json(name, GENERATION_CONFIG) or ends)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        self._backend.encode_special_tokens = not self.parse_special_tokens
        return _encode(self._backend, texts)

    def decode(self, ids: list[int], special: bool = False) -> str:
        return self._backend.decode(ids, skip_special_tokens=not special)

    def rules(self) -> str:
        # The post-processor only adds `start`, and transformers spells it anew with each save.
        post_processor, self._backend.post_processor = self._backend.post_processor, None
        pipeline, self._backend.post_processor = self._backend.to_str(), post_processor
        names = sorted(self._loaded.special_tokens_map.items())  # which templates print
        return xxhash.xxh3_128_hexdigest(f"{self.start} {self.eos} {names} {pipeline}".encode())

    @cached_property
    def huggingface(self) -> Any:
        return self._loaded


def load_kept(folder: Path) -> Tokenizer:
    if (folder / "tokenizer.json").exists():
        return HuggingFaceTokenizer.load(str(folder))
    tokenizer, template = ByteTokenizer(), folder / "chat_template.jinja"
    tokenizer.chat_template = template.read_bytes().decode() if template.exists() else None
    return tokenizer


def byte_level(model: Any) -> Any:
    from tokenizers import Tokenizer, decoders, pre_tokenizers

    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def wrap(backend: Any) -> Any:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT)


def _encode(backend: Any, texts: list[str]) -> list[np.ndarray]:
    return [np.array(each.ids, np.uint32) for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
