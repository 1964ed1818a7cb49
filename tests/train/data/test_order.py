"""Packing and order: every target once per epoch, for any number of ranks."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from shardline.conf.schema import MixedSource
from shardline.model.batch import NO_TARGET
from shardline.parallel.layout import Layout
from shardline.train.data import packing
from shardline.train.data.loader import Loader
from shardline.train.data.order import shuffled

from ...commands import column, train_here
from .helpers import EOS, data_of, everything, jsonl, targets_in, write

pytestmark = pytest.mark.usefixtures("workspace")
CPU = torch.device("cpu")


def pairs(*texts):
    return {"a.jsonl": jsonl(*({"prompt": prompt, "completion": response} for prompt, response in texts))}


def steps_of(rows, layout, batch_size, draws):
    """For each step, the microbatches of all ranks."""
    ranks = [Loader(layout, rank, CPU).training(rows, batch_size, 3, draws) for rank in range(layout.dp)]
    return [[batch for own in step for batch in own.batches] for step in zip(*ranks, strict=True)]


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
def test_text_is_packed_with_no_gap_and_positions_restart(seed):
    rng = random.Random(seed)
    texts = [bytes(rng.choices(b"abcdefgh", k=rng.randint(1, 40))) for _ in range(rng.randint(2, 12))]
    rows = data_of({f"{index:02}.txt": text for index, text in enumerate(texts)}, seq_len=rng.randint(1, 30)).training
    batch = everything(rows)

    counted = batch.targets != NO_TARGET
    assert batch.tokens.numel() - sum(len(text) + 1 for text in texts) < batch.tokens.shape[1]
    assert targets_in(batch) == [token for text in texts for token in (*text[1:], EOS)]
    assert batch.tokens[counted].tolist() == list(b"".join(texts))
    into_document = torch.tensor([place for text in texts for place in range(len(text))])
    assert batch.positions[counted].equal(into_document.minimum(counted.nonzero()[:, 1]))
    assert batch.documents[:-1].tolist() == (batch.positions.flatten() == 0).nonzero().flatten().tolist()


def test_without_the_mask_documents_run_on():
    batch = everything(data_of({"a.txt": b"ab", "b.txt": b"cd"}, seq_len=5, mask_documents=False).training)
    assert batch.targets.tolist() == [[ord("b"), EOS, ord("c"), ord("d"), EOS]]
    assert batch.positions.tolist() == [[0, 1, 2, 3, 4]]
    assert batch.documents is None


@pytest.mark.parametrize("seed", range(10))
def test_examples_are_packed_whole_and_apart(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(packing, "WINDOW", rng.choice([7, 1000]))
    texts = [(f"{index}:" + "p" * rng.randint(0, 9), "r" * rng.randint(1, 20)) for index in range(rng.randint(2, 60))]
    batch = everything(data_of(pairs(*texts), seq_len=rng.randint(32, 70)).training)

    found, lengths = [], batch.documents.diff().tolist()
    for tokens, targets in zip(*(each.flatten().split(lengths) for each in batch[:2]), strict=True):
        found += [(tokens.tolist(), targets.tolist())] if (targets != NO_TARGET).any() else []
    expected = [(list((p + r).encode()), [NO_TARGET] * (len(p) - 1) + [*r.encode(), EOS]) for p, r in texts]
    assert sorted(found) == sorted(expected)


def test_rows_of_examples_are_nearly_full():
    lengths = np.random.default_rng(0).integers(20, 400, 5000)
    filled = np.bincount(packing.best_fit(lengths, 512), lengths)
    assert filled.max() <= 512
    assert filled.mean() > 0.99 * 512


@pytest.mark.parametrize(
    "prompt, response, tokens, targets, cut",
    [
        ("abc", "def", b"abcdef", [*b"def", EOS], 0),
        ("abc", "defg", b"abcdef", [*b"defg"], 1),
        ("abcdefgh", "ijklmnop", b"fghijk", [*b"ijkl"], 1),
        ("abcdefgh", "i", b"defghi", [*b"i", EOS], 1),
    ],
)
def test_a_long_example_is_cut_to_fit_and_counted(prompt, response, tokens, targets, cut):
    data = data_of(pairs((prompt, response)), seq_len=6)
    batch = everything(data.training)
    assert (batch.tokens.tolist(), targets_in(batch)) == ([list(tokens)], targets)
    assert f"; {cut} examples cut to fit data.seq_len=6" in data.describe()[0][2]


@pytest.mark.parametrize("seed", range(12))
def test_every_target_comes_once_per_epoch_on_any_number_of_ranks(tokenizer_folder, seed):
    """Each word occurs once, so that a target is known by its id."""
    rng, numbers = random.Random(seed), iter(range(3, 70_000))
    words = [[next(numbers) for _ in range(rng.randint(2, 12))] for _ in range(rng.randint(30, 60))]
    spelt = [[f"w{number}" for number in each] for each in words]
    if seed % 2:
        files, words = pairs(*((each[0], " ".join(each[1:])) for each in spelt)), [each[1:] for each in words]
    else:
        files = {"a.jsonl": jsonl(*({"text": " ".join(each)} for each in spelt))}
    rows = data_of(files, tokenizer=str(tokenizer_folder), seq_len=rng.randint(14, 30)).training
    dp, micro = rng.randint(1, 7), rng.randint(1, 3)
    batch_size, expected = dp * micro * 2, Counter(token for each in words for token in (*each, 1))

    orders = []
    for epoch in range(2):
        draws = range(epoch * len(rows), (epoch + 1) * len(rows))
        spread, alone = (
            [
                [token for batch in step for token in targets_in(batch)]
                for step in steps_of(rows, each, batch_size, draws)
            ]
            for each in (Layout(dp=dp, micro_batch_size=micro), Layout(micro_batch_size=batch_size))
        )
        assert spread == alone
        assert Counter(token for step in spread for token in step) == expected
        orders.append(spread)
    assert orders[0] != orders[1]


@pytest.mark.parametrize("weights", [(3, 1), (0.9, 0.1), (1, 2**0.5), (1000, 1)])
def test_sources_mix_by_weight_each_in_epochs_of_its_own(workspace, weights):
    write({"a.txt": b"a" * 400} | pairs(*[("p", "rrr")] * 7))

    def mixed(weights):
        mix = [
            MixedSource(f"data/{name}", weight=each) for name, each in zip(("a.txt", "a.jsonl"), weights, strict=True)
        ]
        return data_of(path=None, mix=mix, val_path="text.txt", seq_len=4).training

    mixed((1, 1))
    prepared, rows = sorted(workspace.glob("cache/*")), mixed(weights)
    assert sorted(workspace.glob("cache/*")) == prepared

    drawn = rows.drawn(np.arange(30_000), seed=0)
    of_first = np.cumsum(drawn < 100)
    assert np.abs(of_first - np.arange(1, 30_001) * weights[0] / sum(weights)).max() < 1.5
    assert sorted(drawn[drawn < 100][100:200]) == list(range(100))
    assert sorted(drawn[drawn >= 100][7:14]) == list(range(100, 107))
    assert (rows.drawn(np.arange(29_000, 29_010), seed=0) == drawn[29_000:29_010]).all()
    assert targets_in(rows.batch(np.array([0, 100]))) == [*b"aaaarrr", EOS]


@pytest.mark.parametrize("kind", ["one text", "texts", "pairs"])
def test_held_out_data_is_never_trained_on(tokenizer_folder, kind):
    texts = [f"w{3 * n} w{3 * n + 1} w{3 * n + 2}" for n in range(1, 300)]
    files = {
        "one text": {"a.txt": " ".join(texts).encode()},
        "texts": {"a.jsonl": jsonl(*({"text": text} for text in texts))},
        "pairs": pairs(*(text.split(" ", 1) for text in texts)),
    }[kind]
    data = data_of(files, held_out=True, tokenizer=str(tokenizer_folder), seq_len=16)
    seen, held = (
        {*batch.tokens.flatten().tolist(), *targets_in(batch)} - {0, 1}
        for batch in map(everything, (data.training, data.validation))
    )
    assert not seen & held
    assert seen | held == set(range(3, 900))
    assert 0.01 < len(held) / 897 < 0.04
    assert kind == "one text" or min(held) % 3 == 0


@pytest.mark.parametrize("count", [1, 5, 7])
def test_validation_gives_every_rank_as_many_passes_and_no_row_twice(count):
    rows = data_of({"a.txt": bytes(range(48, 88))}, seq_len=4).validation
    ranks = [list(Loader(Layout(dp=2, micro_batch_size=2), rank, CPU).validation(rows, count)) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1])
    targets = [token for own in ranks for each in own for token in targets_in(*each.batches)]
    assert len(targets) == len(set(targets)) == 4 * count


def test_length_in_epochs_ends_on_the_row_and_can_be_raised(workspace):
    (workspace / "text.txt").write_text("x" * 1000)  # 32 rows
    settings = ["data.val_path=text.txt", "train.steps=null", "run.dir=run"]
    train_here(*settings, "train.epochs=1", "train.batch_size=5")
    assert (len(column("run", "step")), column("run", "tokens")[-1]) == (7, 1000)
    train_here(*settings, "train.epochs=3", "train.batch_size=9")
    assert (len(column("run", "step")), column("run", "tokens")[-1]) == (15, 3000)


def test_length_in_tokens_rounds_up_to_whole_steps(workspace):
    train_here("train.steps=null", "train.tokens=1e3", "run.dir=run")
    assert column("run", "tokens") == [256, 512, 768, 1024]
