import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch

from shardline.conf.schema import DataConfig
from shardline.model.batch import NO_TARGET
from shardline.model.errors import UserError
from shardline.parallel.layout import Layout
from shardline.train.data import sources
from shardline.train.data.loader import Loader
from shardline.train.data.order import shuffled
from shardline.train.data.rows import load_rows
from shardline.train.data.tokenizer import ByteTokenizer, load_tokenizer

CPU, EOS = torch.device("cpu"), ByteTokenizer.eos


def rows_of(folder, files, tokenizer=None, held_out=False, **settings):
    (folder / "data").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / "data" / name).write_bytes(content)
    path = str(folder / "data")
    config = DataConfig(path, None if held_out else path, cache_dir=str(folder / "cache"), **settings)
    return load_rows(config, tokenizer or ByteTokenizer())


@pytest.mark.parametrize("rows", [1, 2, 3, 16, 17, 1000])
def test_each_epoch_draws_every_row_once_in_a_new_order(rows):
    epochs = shuffled(np.arange(3 * rows), rows, seed=1).reshape(3, rows)
    assert (np.sort(epochs) == np.arange(rows)).all()
    if rows > 3:
        orders = {*map(tuple, epochs), tuple(shuffled(np.arange(rows), rows, seed=2)), tuple(range(rows))}
        assert len(orders) == 5


def test_order_needs_no_table():
    drawn = shuffled(np.arange(10**15, 10**15 + 1000), 10**12, seed=0)
    assert len(set(drawn)) == 1000
    assert 0.45 < drawn.mean() / 10**12 < 0.55


@pytest.mark.parametrize("seed", range(10))
def test_packing_makes_every_target_exactly_once(tmp_path, seed):
    rng = random.Random(seed)
    texts = [bytes(rng.choices(b"abcdefgh", k=rng.randint(1, 40))) for _ in range(rng.randint(2, 12))]
    seq_len = rng.randint(1, 30)
    rows, _ = rows_of(tmp_path, {f"{index:02}.txt": text for index, text in enumerate(texts)}, seq_len=seq_len)
    batch = rows.batch(np.arange(len(rows) + 1))

    counted = batch.targets != NO_TARGET
    assert batch.targets[counted].tolist() == [token for text in texts for token in (*text[1:], EOS)]
    assert batch.tokens[counted].tolist() == list(b"".join(texts))
    into_document = torch.tensor([place for text in texts for place in range(len(text))])
    assert batch.positions[counted].equal(into_document.minimum(counted.nonzero()[:, 1]))
    assert batch.documents[:-1].tolist() == (batch.positions.flatten() == 0).nonzero().flatten().tolist()


def test_without_the_mask_documents_run_on(tmp_path):
    rows, _ = rows_of(tmp_path, {"a.txt": b"ab", "b.txt": b"cd"}, seq_len=5, mask_documents=False)
    batch = rows.batch(np.arange(1))
    assert batch.targets.tolist() == [[ord("b"), EOS, ord("c"), ord("d"), EOS]]
    assert batch.positions.tolist() == [[0, 1, 2, 3, 4]]
    assert batch.documents is None


def test_batches_do_not_depend_on_the_layout_or_on_a_restart(tmp_path):
    rows, _ = rows_of(tmp_path, {"a.txt": bytes(range(32, 127))}, seq_len=4)

    def steps(layout, first):
        ranks = [Loader(layout, rank, CPU).training(rows, 12, seed=3, drawn=12 * first) for rank in range(layout.dp)]
        return [
            torch.cat([batch.tokens for own in step for batch in own.batches]).tolist()
            for step in islice(zip(*ranks, strict=True), 5 - first)
        ]

    alone = steps(Layout(micro_batch_size=12), 0)
    assert steps(Layout(dp=3, micro_batch_size=2), 0) == alone
    assert steps(Layout(dp=2, micro_batch_size=1), 3) == alone[3:]
    assert set(Counter(tuple(row) for step in alone[:4] for row in step).values()) == {2}  # 24 rows, two epochs


@pytest.mark.parametrize("count", [1, 5, 7])
def test_validation_gives_every_rank_as_many_passes_and_no_row_twice(tmp_path, count):
    _, rows = rows_of(tmp_path, {"a.txt": b"x" * 40}, seq_len=4)
    ranks = [Loader(Layout(dp=2, micro_batch_size=2), rank, CPU).validation(rows, count) for rank in range(2)]
    assert len(ranks[0].batches) == len(ranks[1].batches)
    assert sum(own.targets for own in ranks) == 4 * count


def test_held_out_text_is_never_trained_on(tmp_path):
    training, validation = rows_of(tmp_path, {"a.txt": b"a" * 980 + b"b" * 19}, held_out=True, seq_len=16)
    seen, held = (rows.batch(np.arange(len(rows))) for rows in (training, validation))
    assert set(seen.tokens.unique().tolist()) | set(seen.targets.unique().tolist()) == {ord("a"), NO_TARGET}
    assert set(held.targets.unique().tolist()) == {ord("b"), EOS, NO_TARGET}


def test_a_validation_file_inside_the_training_folder_is_left_out(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name)
    found = sources.open_sources(DataConfig(str(tmp_path), str(tmp_path / "b.txt")))
    assert [list(source.documents()) for source in found.values()] == [["a"], ["b"]]


def test_a_bom_and_crlf_read_like_the_clean_file(tmp_path):
    clean = "naïve\n\n文字\u2028still the same line\n"
    saved = b"\xef\xbb\xbf" + clean.replace("\n", "\r\n").encode()
    rows, _ = rows_of(tmp_path, {"A.TXT": saved, ".DS_Store": b"\xff", "empty.txt": b"\n"})
    assert rows.corpus.tokens.tolist() == [*clean.encode(), EOS]


@pytest.mark.parametrize(
    "files, message",
    [
        ({"a.txt": "one\ncafé".encode("latin-1")}, r"a\.txt, line 2, is not UTF-8"),
        ({"a.txt": "one".encode("utf-16")}, r"a\.txt, line 1, is not UTF-8"),
        ({"a.JSONL": b'{"text": "one"}'}, "is not plain text"),
        ({"a.txt": b""}, "holds no text"),
        ({"a.txt": b"x" * 2000}, "is over the limit"),
        ({}, "matches no file"),
    ],
)
def test_files_that_cannot_be_read_are_refused(tmp_path, monkeypatch, files, message):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 1000)
    with pytest.raises(UserError, match=message):
        rows_of(tmp_path, files)


def test_a_hugging_face_tokenizer_keeps_large_ids_and_one_bos_and_eos(tmp_path, tokenizer_folder):
    rows, _ = rows_of(tmp_path, {"a.txt": b"w69999 w7 <eos>"}, load_tokenizer(str(tokenizer_folder)))
    assert rows.corpus.tokens.tolist() == [0, 69_999, 7, 2, 2, 2, 1]  # a typed "<eos>" is three unknown words


def test_the_cache_follows_the_text_and_the_tokenizer(tmp_path, tokenizer_folder):
    assert rows_of(tmp_path, {"a.txt": b"w7"})[0].corpus.tokens.tolist() == [*b"w7", EOS]
    assert rows_of(tmp_path, {"a.txt": b"w8"})[0].corpus.tokens.tolist() == [*b"w8", EOS]
    assert rows_of(tmp_path, {}, load_tokenizer(str(tokenizer_folder)))[0].corpus.tokens.tolist() == [0, 8, 1]


def test_jobs_can_share_an_empty_cache(tmp_path):
    config = DataConfig(cache_dir=str(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        corpora = [rows.corpus for rows, _ in pool.map(lambda _: load_rows(config, ByteTokenizer()), range(4))]
    expected = sum(len(text.encode()) + 1 for text in sources.PythonDocs().documents())
    assert [len(corpus.tokens) for corpus in corpora] == [expected] * 4
