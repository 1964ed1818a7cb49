import os
import random
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from shardline.launch import prepare
from shardline.model.errors import UserError
from shardline.train.data import cache, encode, passages, readers, sources

from ...commands import SMALL, column, printed_by, train_here
from ...families import CHATML, small_bpe, their_tokenizer
from .helpers import EOS, corpus_of, jsonl, texts_in, write

pytestmark = pytest.mark.usefixtures("workspace")


def in_the_manner_of(kind):
    if kind == "gpt2":
        return small_bpe()
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "llama2":  # marks the start of a text, and splits no words
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "t5":
        backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()])
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s*\n|\s+(?!\S)|\S"), "isolated")
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["</s>", "<unk>"], show_progress=False)
    backend.train_from_iterator([*topics["specialnames"].splitlines(True), "文字化け" * 9, "1234567890" * 9], trainer)
    if kind == "t5":  # from that vocabulary, because the Unigram trainer gives another each time
        backend.model = models.Unigram([(backend.id_to_token(rank), -5 - rank / 99) for rank in range(500)], unk_id=1)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("kind", ["gpt2", "llama2", "llama3", "t5"])
def test_a_long_text_gets_the_tokens_of_the_whole_from_many_workers(monkeypatch, kind):
    monkeypatch.setattr(passages, "PASSAGE", 600)
    monkeypatch.setattr(encode, "PASSAGE", 600)
    monkeypatch.setattr(encode, "BATCH_CHARACTERS", 3000)
    rng, tokenizer = random.Random(0), in_the_manner_of(kind)
    tokenizer.save_pretrained("tokenizer")
    odd = [" " * 90, "\n\n\n", "文字化け" * 400, "1234567", "e\u0301", "x" * 50]
    text = "".join(line + rng.choice(odd) * (rng.random() < 0.1) for line in topics["specialnames"].splitlines(True))
    corpus = corpus_of({"a.txt": text.encode(), "b.jsonl": jsonl({"text": text})}, tokenizer="tokenizer")
    whole = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    assert corpus.tokens.tolist() == whole * 2
    assert corpus.ends.tolist() == [len(whole), 2 * len(whole)]


@pytest.mark.parametrize(
    "name, start, row, end",
    [("a.txt", "", "word " * 200, ""), ("a.json", "[", '{"text":"%s"},' % ("w" * 999), "{}]")],
    ids=["text", "json"],
)
def test_one_huge_line_is_never_in_memory(name, start, row, end):
    write({name: (start + row * 40_000 + end).encode()})
    tracemalloc.start()
    tokens = corpus_of().summary.tokens
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tokens >= 40_000_000
    assert peak < 12_000_000 + 5_000_000 * len(os.sched_getaffinity(0))


def test_large_ids_survive_with_one_bos_and_one_eos(tokenizer_folder):
    write({"a.txt": b"<bos> w69999 w7 <eos>"})
    as_text, parsed = (corpus_of(tokenizer=str(tokenizer_folder), parse_special_tokens=each) for each in (False, True))
    assert as_text.tokens.tolist() == [0, 2, 2, 2, 69_999, 7, 2, 2, 2, 1]  # a typed "<eos>" is three unknown words
    assert parsed.tokens.tolist() == [0, 69_999, 7, 1]


def test_the_cache_follows_the_text_the_tokenizer_the_template_and_the_settings(tokenizer_folder):
    assert corpus_of({"a.txt": b"w7"}).tokens.tolist() == [*b"w7", EOS]
    written = os.stat("data/a.txt")
    write({"a.txt": b"w8"})
    os.utime("data/a.txt", ns=(written.st_atime_ns, written.st_mtime_ns))
    assert corpus_of().tokens.tolist() == [*b"w8", EOS]
    assert corpus_of(tokenizer=str(tokenizer_folder)).tokens.tolist() == [0, 8, 1]

    write({"a.jsonl": jsonl({"prompt": "a", "completion": "b"})}, "pairs")
    variants = [{}, {"chat_template": "plain"}, {"chat_template": "chatml"}, {"text_field": "prompt"}]
    assert len({corpus_of(path="pairs", **each).summary.fingerprint for each in variants}) == 4


def test_and_the_names_that_a_template_prints():
    write({"a.jsonl": jsonl({"prompt": "a", "completion": "b"})})
    for number, token in ((3, "<s>"), (1, "<|im_start|>")):
        small_bpe(bos_token=token, chat_template="{{ bos_token }}" + CHATML).save_pretrained("tokenizer")
        assert corpus_of(tokenizer="tokenizer").tokens[0] == number


def test_but_text_needs_no_new_tokens_for_a_new_template():
    assert corpus_of({"a.txt": b"a"}).folder == corpus_of(chat_template="plain").folder


def test_prepared_replies_keep_their_template():
    folder = str(corpus_of({"a.jsonl": jsonl({"prompt": "a", "completion": "b"})}, chat_template="plain").folder)
    with pytest.raises(UserError, match="prepared with another chat template") as refusal:
        corpus_of(path=folder, tokenizer="bytes")
    advised = str(refusal.value).rpartition("=")[2]
    assert corpus_of(path=folder, tokenizer="bytes", chat_template=advised).summary == corpus_of(path=folder).summary


def test_a_restart_reads_no_file_and_a_copy_is_not_tokenised_again(monkeypatch):
    first = corpus_of({"a.txt": b"text"}).folder
    monkeypatch.setattr(readers.DataFile, "open", None)
    assert corpus_of(path=shutil.copytree("data", "copy")).folder == first
    monkeypatch.setattr(cache, "checksum", None)
    assert corpus_of(seq_len=3).folder == first


def test_a_file_that_changes_while_it_is_read_is_not_cached(monkeypatch):
    write({"a.txt": b"half"})
    blocks = readers.DataFile.blocks
    monkeypatch.setattr(readers.DataFile, "blocks", lambda file: write({"a.txt": b"half and the rest"}) or blocks(file))
    with pytest.raises(UserError, match="changed while it was being read"):
        corpus_of()


def test_jobs_share_an_empty_cache_and_one_of_them_tokenises():
    command = [sys.executable, "-m", "shardline.launch", "prepare", "data.cache_dir=cache"]
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = [job.communicate()[0] for job in jobs]
    texts = list(sources.PythonDocs().documents(None))
    tokens = sum(len(text.encode()) + 1 for text in texts)
    for output in outputs:
        assert f"{len(texts):,} documents, {tokens:,} tokens, {tokens - len(texts):,} target tokens" in output
    assert "".join(outputs).count("Tokenising") == 1


def test_a_prepared_folder_trains_like_its_source_and_brings_its_tokenizer(capsys):
    bpe = ["data.tokenizer=bpe", "data.bpe_size=300"]
    folder = printed_by(prepare, capsys, "data.path=text.txt", *bpe).split()[-1]
    train_here("run.dir=source", *bpe)
    shutil.move(folder, "prepared")
    shutil.rmtree(".cache")
    os.remove("text.txt")
    train_here("run.dir=run", "data.path=prepared")
    assert column("run", "loss") == column("source", "loss")
    with pytest.raises(SystemExit, match="prepared with another tokenizer"):
        train_here("run.dir=other", "data.path=prepared", "data.tokenizer=bytes")
    os.truncate("prepared/tokens.bin", 100)
    with pytest.raises(SystemExit, match="prepared is damaged"):
        train_here("run.dir=other", "data.path=prepared")


def test_a_bpe_is_the_same_each_time_and_loses_no_text():
    one, again = (corpus_of(path="text.txt", tokenizer="bpe", bpe_size=500, cache_dir=name) for name in "ab")
    assert one.summary == again.summary
    tokenizer = their_tokenizer(one.folder / "tokenizer")
    assert len(tokenizer) == 500
    assert tokenizer.decode(one.tokens[:-1].tolist()) == Path("text.txt").read_text(encoding="utf-8")
    assert one.summary.tokens < 0.5 * os.path.getsize("text.txt")


def test_a_run_on_prepared_tokens_imports_no_reader_and_no_wandb():
    command = [sys.executable, "-X", "importtime", "-m", "shardline.train", *SMALL, "data.path=text.txt"]
    imported = {
        line.split()[-1]
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    }
    assert "torch" in imported
    assert not imported & {"datasets", "pyarrow", "wandb", "transformers"}


def test_the_cache_is_not_read_as_data():
    write({"a.txt": b"a"})
    assert texts_in(corpus_of(cache_dir="data/cache")) == texts_in(corpus_of(cache_dir="data/cache")) == ["a"]
