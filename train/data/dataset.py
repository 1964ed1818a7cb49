"""The data of a run: its tokenizer, the rows that it trains on, and those that validate."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ...conf.schema import AUTO, DataConfig
from ...model.errors import blaming
from ...model.spec import ModelSpec
from .bpe import train_bpe
from .cache import Cache
from .corpus import Corpus
from .locate import training_sources, validation_source
from .mixture import Mixture
from .objectives import MaskedTokens, Rows, objective_of, reader_of
from .prepare import prepare
from .rows import ExampleRows, held_out_from
from .templates import find_template
from .tokenizer import ByteTokenizer, HuggingFaceTokenizer, Tokenizer


@dataclass(frozen=True)
class Data:
    tokenizer: Tokenizer
    training: Mixture
    validation: Mixture
    by_source: dict[str, list[Rows]]  # the same rows, by the setting that names their corpus

    @property
    def fingerprints(self) -> dict[str, str]:
        shares = zip(self.training.sources, self.training.shares, strict=True)
        sources = (f"{rows.corpus.summary.fingerprint} x {share:.6g}" for rows, share in shares)
        return {"tokenizer": self.tokenizer.fingerprint, "data": " + ".join(sources)}

    @property
    def contents(self) -> dict[str, str]:
        """Fingerprints, by the setting that names what they are of."""
        by_source = {label: parts[0].corpus.summary.fingerprint for label, parts in self.by_source.items()}
        return {"data.tokenizer": self.tokenizer.fingerprint} | by_source

    def describe(self) -> list[tuple[str, Corpus, str]]:
        """Each source's label, corpus and counts."""
        masking = isinstance(self.training.objective, MaskedTokens)
        return [(label, parts[0].corpus, _counts(parts, masking)) for label, parts in self.by_source.items()]


def make_tokenizer(config: DataConfig, inherited: Tokenizer | None = None, masking: bool = False) -> Tokenizer:
    """`inherited` is that of the model that the command starts from, if the settings leave it in charge."""
    tokenizer = inherited or _named_tokenizer(config)
    tokenizer = tokenizer.with_mask() if masking else tokenizer
    tokenizer.parse_special_tokens = config.parse_special_tokens
    if config.chat_template is not None:
        tokenizer.chat_template = find_template(config.chat_template, tokenizer)
    return tokenizer


def _named_tokenizer(config: DataConfig) -> Tokenizer:
    if config.tokenizer == AUTO:
        prepared = [source for source in training_sources(config).values() if isinstance(source, Path)]
        return Corpus(prepared[0]).tokenizer() if prepared else ByteTokenizer()
    if config.tokenizer == "bpe":
        return train_bpe(training_sources(config), config.bpe_size, Cache(config.cache_dir))
    with blaming(f"data.tokenizer={config.tokenizer}"):
        return ByteTokenizer() if config.tokenizer == "bytes" else HuggingFaceTokenizer.load(config.tokenizer)


def load_data(config: DataConfig, tokenizer: Tokenizer, spec: ModelSpec) -> Data:
    """Prepares whatever the cache lacks."""
    cache, sources, objective = Cache(config.cache_dir), training_sources(config), objective_of(spec, config, tokenizer)
    # First: it is small, and its mistakes should not wait for the rest.
    given = _validation_rows(config, tokenizer, spec)
    parts: dict[str, list[Rows]] = {}
    for label, source in sources.items():
        corpus = prepare(label, source, tokenizer, cache, reader_of(spec))
        with blaming(label):
            bounds = [0, *([] if given else [held_out_from(corpus)]), len(corpus.tokens)]
            parts[label] = [objective.rows(corpus, cache, *between) for between in pairwise(bounds)]
    weights = [source.weight for source in config.mix] or [1]
    training = Mixture([rows[0] for rows in parts.values()], objective, config.mask_documents, weights)
    validation = Mixture([rows[-1] for rows in (given or parts).values()], objective, config.mask_documents)
    return Data(tokenizer, training, validation, parts | given)


def load_validation(config: DataConfig, tokenizer: Tokenizer, spec: ModelSpec) -> Mixture:
    """The training data is needed only if a part of it is held out."""
    if given := _validation_rows(config, tokenizer, spec):
        return Mixture(next(iter(given.values())), objective_of(spec, config, tokenizer), config.mask_documents)
    return load_data(config, tokenizer, spec).validation


def _validation_rows(config: DataConfig, tokenizer: Tokenizer, spec: ModelSpec) -> dict[str, list[Rows]]:
    if not (found := validation_source(config)):
        return {}
    (label, source), cache = found, Cache(config.cache_dir)
    corpus = prepare(label, source, tokenizer, cache, reader_of(spec))
    with blaming(label):
        return {label: [objective_of(spec, config, tokenizer).rows(corpus, cache, 0, len(corpus.tokens))]}


def _counts(parts: list[Rows], masking: bool) -> str:
    """The counts of one corpus, given all the rows that it makes."""
    summary, seq_len = parts[0].corpus.summary, parts[0].seq_len
    counts = f"{summary.documents:,} documents, {summary.tokens:,} tokens"
    if not masking:
        counts += f", {summary.targets:,} target tokens"
    if summary.unknown:
        counts += f"; {summary.unknown:,} tokens stand for text that the tokenizer does not know"
    if summary.skipped:
        counts += f"; {summary.skipped:,} empty ones skipped"
    if packings := [rows.packing for rows in parts if isinstance(rows, ExampleRows)]:
        filled = sum(packing.filled for packing in packings) / (seq_len * sum(map(len, parts)))
        cut = sum(packing.cut for packing in packings)
        counts += f"; {cut:,} examples cut to fit {packings[0].room}; rows {filled:.1%} full"
        if summary.for_encoder:
            counts += f"; {summary.tokens / summary.targets - 1:.2f} source tokens to a target token"
    return counts
