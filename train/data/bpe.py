"""A byte-level BPE, trained on the user's own data."""

from collections.abc import Iterator
from pathlib import Path

from ...model.errors import UserError, blaming
from .cache import Cache, digest
from .documents import Conversation, Document, LongText, Pair
from .sources import Opened
from .tokenizer import END_OF_TEXT, HuggingFaceTokenizer, Tokenizer, byte_level, wrap

SAMPLE_CHARACTERS = 2**27  # from the starts of the sources, in equal shares. The trainer keeps every distinct word


def train_bpe(opened: dict[str, Opened], size: int, cache: Cache) -> Tokenizer:
    """It has fewer than `size` tokens if the data has too few different words."""
    from tokenizers import Tokenizer as Backend
    from tokenizers import models, pre_tokenizers, trainers

    sources, identities = {}, []
    for label, source in opened.items():
        if isinstance(source, Path):
            raise UserError(f"{label} is tokenised already. Leave data.tokenizer unset, to use its tokenizer.")
        with blaming(label):
            identities.append(source.identity(cache))
        sources[label] = source

    def train(folder: Path) -> None:
        print(f"Training a BPE of {size:,} tokens", flush=True)
        backend, alphabet = byte_level(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
        )
        share = SAMPLE_CHARACTERS // len(sources)
        texts = (text for label, source in sources.items() for text in _sample(label, source.documents(cache), share))
        backend.train_from_iterator(texts, trainer)
        (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")

    folder = cache.entry(f"bpe-{digest(size, identities)}", train)
    return HuggingFaceTokenizer(wrap(Backend.from_file(str(folder / "tokenizer.json"))), generation={})


def _sample(label: str, documents: Iterator[Document | None], characters: int) -> Iterator[str]:
    with blaming(label):
        for text in (text for document in documents for text in _texts(document)):
            yield text
            characters -= len(text)
            if characters <= 0:
                return


def _texts(document: Document | None) -> Iterator[str]:
    match document:
        case LongText():
            yield from document.blocks
        case Pair():
            yield from (text for text in (document.prompt, document.response) if isinstance(text, str))
        case Conversation():
            yield from (message["content"] for message in document.messages)
        case str():
            yield document
