"""Training data, written twice: as text with a tokenizer for shardline, and as the same token ids for the peers."""

import json
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

EOS = "<eos>"
DOCUMENT_WORDS = 2**16
PASSAGE_CHARS = 2**12
PASSAGES_PER_DOCUMENT = 32
MAX_CHARS_PER_TOKEN = 5  # a small BPE stays below this on prose and code


def write_zipf(folder: Path, vocab_size: int, train_tokens: int, val_tokens: int) -> None:
    """Random words with the frequencies of natural text, the common ones spread over the whole vocabulary."""
    words = np.array([f"w{index}" for index in range(vocab_size - 1)])
    vocab = {word: index for index, word in enumerate([*words.tolist(), EOS])}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token=EOS))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    rng = np.random.default_rng(0)
    weights = 1 / (1 + rng.permutation(len(words)))

    def documents(tokens: int) -> list[str]:
        sample = rng.choice(words, tokens, p=weights / weights.sum()).tolist()
        return [" ".join(sample[start : start + DOCUMENT_WORDS]) for start in range(0, tokens, DOCUMENT_WORDS)]

    _write_tokenizer(folder, tokenizer)
    _write_split(folder, "train", tokenizer, documents(train_tokens))
    _write_split(folder, "val", tokenizer, documents(val_tokens))


def write_text(folder: Path, source: Path | None, vocab_size: int, train_tokens: int, val_tokens: int) -> None:
    """Real text, with a BPE trained on it. Raises if `train_tokens` would take more than one epoch."""
    missing_chars = (train_tokens + val_tokens) * MAX_CHARS_PER_TOKEN
    passages: list[str] = []
    for text in python_texts() if source is None else _read(source, "*"):
        passages += [text[start : start + PASSAGE_CHARS] for start in range(0, len(text), PASSAGE_CHARS)]
        missing_chars -= len(text)
        if missing_chars <= 0:
            break
    random.Random(0).shuffle(passages)
    held_out = max(1, len(passages) * val_tokens // (train_tokens + val_tokens))
    val, train = _join(passages[:held_out]), _join(passages[held_out:])

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(train, trainer)

    _write_tokenizer(folder, tokenizer)
    _write_split(folder, "val", tokenizer, val)
    found = _write_split(folder, "train", tokenizer, train)
    if found < train_tokens:
        raise SystemExit(f"The corpus has {found:,} tokens of the {train_tokens:,} needed: give a larger --corpus.")


def python_texts() -> Iterator[str]:
    """Python's reference manual, then its standard library, then the installed packages."""
    yield from topics.values()
    stdlib = Path(sysconfig.get_path("stdlib"))
    yield from _read(stdlib, "*.py", skip=("site-packages", "test", "encodings", "pydoc_data"))
    yield from _read(Path(sysconfig.get_path("purelib")), "*.py")


def _read(root: Path, pattern: str, skip: tuple[str, ...] = ()) -> Iterator[str]:
    files = sorted(root.rglob(pattern)) if root.is_dir() else [root]
    random.Random(0).shuffle(files)
    for file in files:
        if not file.is_dir() and set(skip).isdisjoint(file.relative_to(root).parts):
            yield file.read_text(encoding="utf-8", errors="replace")


def _join(passages: list[str]) -> list[str]:
    starts = range(0, len(passages), PASSAGES_PER_DOCUMENT)
    return ["".join(passages[start : start + PASSAGES_PER_DOCUMENT]) for start in starts]


def _write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    (folder / "tokenizer").mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(config))


def _write_split(folder: Path, split: str, tokenizer: Tokenizer, documents: list[str]) -> int:
    """Returns the number of tokens."""
    (folder / split).mkdir()
    for index, document in enumerate(documents):
        (folder / split / f"{index:05}.txt").write_text(document, encoding="utf-8")
    eos = tokenizer.token_to_id(EOS)
    tokens = np.concatenate([[*encoding.ids, eos] for encoding in tokenizer.encode_batch_fast(documents)])
    np.save(folder / f"{split}.npy", tokens)
    return len(tokens)
