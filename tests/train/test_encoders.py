"""Encoder-decoders and encoders alone, through the commands."""

import gzip
import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer

from shardline.launch import export, generate, plan
from shardline.model.batch import NO_TARGET, Batch
from shardline.model.errors import UserError
from shardline.model.parameters import placed_weights
from shardline.model.transformer import Transformer
from shardline.parallel.layout import Layout
from shardline.train import evaluate
from shardline.train.checkpoint.store import open_checkpoint
from shardline.train.data.dataset import load_data, make_tokenizer
from shardline.train.data.loader import Loader

from ..commands import column, compose, in_process, printed_by, train_here, train_on
from ..launch.test_verify import verify_here

EOS, MASK = 256, 257
PAIRS = "data.path=source.txt", "data.target_path=target.txt"
VALIDATION = "data.val_path=source.txt", "data.val_target_path=target.txt"
ORIGINAL = "model=transformer_base", "model.encoder_layers=2", "model.heads=4", "model.dropout=0"
FAMILIES = {
    "original": (*ORIGINAL, *PAIRS, "data.source_len=48"),
    "t5": ("model=t5_small", "model.encoder_layers=2", "model.vocab_size=0", "model.dropout=0", *PAIRS),
    "bert": ("model=bert_base", "model.heads=4", "model.vocab_size=0", "model.dropout=0"),
}
FRAMES = *ORIGINAL, "model.features=3", "data.prompt_field=audio", "data.response_field=words"


@pytest.fixture
def pairs(workspace):
    rng = random.Random(0)
    sources = ["".join(rng.choices("abcdefgh", k=rng.randint(1, 6))) for _ in range(2000)]
    Path("source.txt").write_text("\n".join(sources) + "\n")
    Path("target.txt").write_text("\n".join(sources).upper() + "\n")
    return sources


def data_of(*overrides):
    config = compose(*overrides)
    return load_data(config.data, make_tokenizer(config.data, masking=not config.model.causal), config.model)


def pairs_in(rows):
    """Each as (source, the decoder's input, its targets)."""
    batch = rows.batch(np.arange(len(rows)))
    sides = (batch.source.tokens, batch.source), (batch.tokens, batch), (batch.targets, batch)
    parts = (values.flatten(0, 1).split(side.documents.diff().tolist()) for values, side in sides)
    return [[part.tolist() for part in each] for each in zip(*parts, strict=True) if (each[2] != NO_TARGET).any()]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_continues_on_any_layout(pairs, ranks, family):
    settings = *FAMILIES[family], "train.steps=12", "eval.every=6", "optim.lr=0.003"
    settings += ("eval.sample=true", "generate.prompt=abc", "generate.max_new_tokens=4") * (family != "bert")
    train_here(*settings, "run.dir=whole")
    legs = [
        (2, "parallel.dp=2"),
        (4, "parallel.tp=2 parallel.pp=2"),
        (2, "parallel.pp=2 parallel.schedule=zero_bubble"),
    ]
    for leg, (count, layout) in enumerate([*legs, (2, "parallel.tp=2")], 1):
        train_on(ranks, count, *settings, *layout.split(), "run.dir=parts", f"train.stop_at={3 * leg}")
    for key in ("step", "tokens", "sample"):
        assert column("parts", key) == column("whole", key)
    for key in ("loss", "val_loss"):
        parts, whole = (list(filter(None, column(run_dir, key))) for run_dir in ("parts", "whole"))
        assert parts == pytest.approx(whole, abs=1e-4, rel=0)
    train_on(ranks, 2, *FAMILIES[family], "parallel.pp=2", command=verify_here)


def test_the_2017_model_learns_to_translate(pairs, capsys):
    train_here(*FAMILIES["original"], "run.dir=run", "train.steps=300", "train.batch_size=16", "eval.every=300")
    options = "run.dir=run", "generate.temperature=0"
    assert [printed_by(generate, capsys, *options, f"generate.prompt={text}") for text in ("bad", "face")] == [
        "BAD\n",
        "FACE\n",
    ]
    with pytest.raises(SystemExit, match="No architecture of transformers fits"):
        in_process(export.run, "run.dir=run", "export.dir=out")


def test_each_pair_is_in_one_row_whole_or_cut_at_its_ends(pairs):
    with open("source.txt", "a") as sources, open("target.txt", "a") as targets:
        sources.write("s" * 99 + "\nshort\n")
        targets.write("short\n" + "t" * 99 + "\n")
    rows = data_of(*ORIGINAL, *PAIRS, *VALIDATION, "data.seq_len=24", "data.source_len=40").training
    expected = [[[*text.encode(), EOS], [EOS, *text.upper().encode()], [*text.upper().encode(), EOS]] for text in pairs]
    expected += [
        [[*b"s" * 39, EOS], [EOS, *b"short"], [*b"short", EOS]],
        [[*b"short", EOS], [EOS, *b"t" * 23], [*b"t" * 24]],
    ]
    assert sorted(pairs_in(rows)) == sorted(expected)
    assert rows.sources[0].packing.cut == 2 and sum(len(pair[2]) for pair in expected) > 0.95 * 24 * len(rows)


def test_two_files_read_like_a_table_however_they_were_saved(pairs):
    Path("table.jsonl").write_text("".join(json.dumps({"q": text, "a": text.upper()}) + "\n" for text in pairs))
    Path("s.gz").write_bytes(gzip.compress(("\r\n".join(pairs) + "\r\n\r\n").encode("utf-8-sig")))
    sources = (
        PAIRS,
        ("data.path=s.gz", PAIRS[1]),
        ("data.path=table.jsonl", "data.prompt_field=q", "data.response_field=a"),
    )
    found = [data_of(*ORIGINAL, *source, "data.prompt_prefix=say: ") for source in sources]
    assert found[0].fingerprints == found[1].fingerprints == found[2].fingerprints
    assert all(bytes(pair[0][:5]) == b"say: " for pair in pairs_in(found[0].validation))


def test_a_stray_carriage_return_shifts_no_pair(workspace):
    Path("source.txt").write_bytes(b"a\rb\nc\nd\n")
    Path("target.txt").write_bytes(b"A\nC\nD\rE\n")
    found = pairs_in(data_of(*ORIGINAL, *PAIRS, *VALIDATION).training)
    texts = {bytes(source[:-1]): bytes(target[:-1]) for source, _, target in found}
    assert texts == {b"a\rb": b"A", b"c": b"C", b"d": b"D\rE"}
    Path("source.txt").write_bytes(b"a\rc\rd\r")
    with pytest.raises(UserError, match=r"source\.txt ends its lines with a lone CR"):
        data_of(*ORIGINAL, *PAIRS)


@pytest.mark.parametrize("file", ["nested.jsonl", "nested.parquet"])
def test_a_dotted_field_reaches_into_an_object(pairs, file):
    rows = [{"id": 1, "translation": {"en": text, "de": text.upper()}} for text in pairs]
    pq.write_table(pa.Table.from_pylist(rows), "nested.parquet")
    Path("nested.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    fields = "data.prompt_field=translation.en", "data.response_field=translation.de"
    assert data_of(*ORIGINAL, f"data.path={file}", *fields).fingerprints == data_of(*ORIGINAL, *PAIRS).fingerprints


def test_the_prefix_reaches_every_source_or_is_refused(pairs):
    prefix = "data.prompt_prefix=say: "
    plain = data_of(*ORIGINAL, *PAIRS, prefix)
    prepared = f"data.path={plain.training.sources[0].corpus.folder}"
    for source in ("data.mix=[{path:source.txt,target_path:target.txt}]", prepared):
        assert data_of(*ORIGINAL, source, prefix).fingerprints == plain.fingerprints
    with pytest.raises(UserError, match=r"prepared with data\.prompt_prefix='say: '"):
        data_of(*ORIGINAL, prepared)


def test_unknown_tokens_are_counted(workspace, tokenizer_folder):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder, unk_token="<unknown>")
    tokenizer.save_pretrained("tokenizer")
    Path("source.txt").write_text("w3 what\nw4\n")
    Path("target.txt").write_text("w5\nwho why w6\n")
    assert "; 3 tokens stand for text" in data_of(*ORIGINAL, *PAIRS, "data.tokenizer=tokenizer").describe()[0][2]


def test_a_run_on_two_files_is_evaluated_on_a_table(pairs, capsys):
    train_here(*FAMILIES["original"], *VALIDATION, "run.dir=run", "eval.max_rows=1000")
    Path("table.jsonl").write_text("".join(json.dumps({"q": text, "a": text.upper()}) + "\n" for text in pairs))
    table = "data.val_path=table.jsonl", "data.prompt_field=q", "data.response_field=a"
    found = json.loads(printed_by(evaluate, capsys, "run.dir=run", *table).splitlines()[-1])
    assert found["val_loss"] == pytest.approx(column("run", "val_loss")[-1], abs=1e-5)


@pytest.mark.parametrize(
    "family, loader, rate, options",
    [
        ("t5", AutoModelForSeq2SeqLM, "dropout_rate", ()),
        ("bert", AutoModelForMaskedLM, "hidden_dropout_prob", ("data.tokenizer=bpe", "model.tie_embeddings=false")),
    ],
)
def test_an_export_from_scratch_reads_text_as_in_training(pairs, family, loader, rate, options):
    train_here(*FAMILIES[family], *options, "model.dropout=0.2", "run.dir=run")
    in_process(export.run, "run.dir=run", "export.dir=out")
    theirs, report = loader.from_pretrained("out", output_loading_info=True)
    assert not report["missing_keys"] and getattr(theirs.config, rate) == 0.2

    run = open_checkpoint("run.dir", "run", None)
    tokenizer, ours = run.tokenizer(), Transformer(run.spec).eval()
    run.weights().load(placed_weights(ours))
    batch = Batch.of(torch.tensor([[*tokenizer.encode(["bad"])[0].tolist(), tokenizer.eos]]))
    inputs = dict(AutoTokenizer.from_pretrained("out")(["bad", "a longer text"], padding=True, return_tensors="pt"))
    if family == "t5":
        batch = Batch.of(torch.tensor([[EOS, 66]]))._replace(source=batch)
        inputs["decoder_input_ids"] = batch.tokens.repeat(2, 1)
    with torch.no_grad():
        expected = ours.logits(batch)[0]
        assert (theirs(**inputs).logits[0, : len(expected)] - expected).abs().max() < 1e-4


@pytest.mark.parametrize("file", ["speech.parquet", "speech.jsonl"])
def test_features_come_from_an_array_column(workspace, capsys, file):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abc"), rng.integers(1, 4))) for _ in range(300)]
    frames = [np.eye(3)[["abc".index(letter) for letter in word for _ in range(2)]].tolist() for word in words]
    rows = [{"audio": audio, "words": word} for audio, word in zip(frames, words, strict=True)]
    pq.write_table(pa.Table.from_pylist(rows), "speech.parquet")
    Path("speech.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = *FRAMES, f"data.path={file}", f"data.val_path={file}"
    found = [(bytes(targets[:-1]).decode(), source) for source, _, targets in pairs_in(data_of(*settings).training)]
    assert sorted(found) == sorted(zip(words, frames, strict=True))
    if file.endswith("parquet"):
        train_here(*settings, "run.dir=run", "train.steps=200", "eval.every=200")
        np.save("cab.npy", np.eye(3)[[2, 2, 0, 0, 1, 1]])
        assert (
            printed_by(generate, capsys, "run.dir=run", "generate.features=cab.npy", "generate.temperature=0")
            == "cab\n"
        )


def test_masks_depend_on_the_draw_and_not_on_the_layout(workspace):
    rows = data_of(*FAMILIES["bert"], "data.path=text.txt", "data.seq_len=200").training

    def epoch(number, dp, size):
        layout, draws = Layout(dp=dp, micro_batch_size=size), range(number * len(rows), number * len(rows) + 96)
        steps = (next(Loader(layout, rank, torch.device("cpu")).training(rows, 96, 0, draws)) for rank in range(dp))
        batches = [batch for step in steps for batch in step.batches]
        for batch in batches:
            assert set((batch.targets.flatten() != NO_TARGET).nonzero().flatten().tolist()) <= set(
                batch.scored.tolist()
            )
            assert len(batch.scored.unique()) == len(batch.scored) == 30 * size
        return torch.cat([batch.tokens for batch in batches]), torch.cat([batch.targets for batch in batches])

    tokens, targets = epoch(0, 1, 96)
    assert all(map(torch.equal, (tokens, targets), epoch(0, 4, 3)))
    hidden = targets != NO_TARGET
    assert hidden.float().mean() == pytest.approx(0.15, abs=0.005) and EOS not in targets
    assert (tokens[hidden] == MASK).float().mean() == pytest.approx(0.8, abs=0.03) and MASK not in tokens[~hidden]
    assert (tokens == targets).sum() / hidden.sum() == pytest.approx(0.1, abs=0.03)
    text = Path("text.txt").read_bytes()
    assert all(bytes(row[: row.index(EOS)]) in text for row in torch.where(hidden, targets, tokens).tolist())
    assert len({*map(tuple, hidden.tolist())} & {*map(tuple, (epoch(1, 1, 96)[1] != NO_TARGET).tolist())}) == 0


@pytest.mark.parametrize(
    "overrides, message",
    [
        ((*FAMILIES["t5"], "parallel.cp=2"), "takes neither an encoder nor relative positions"),
        ((*FAMILIES["bert"], "parallel.cp=2"), "takes neither an encoder"),
        ((*FAMILIES["original"], "parallel.tp=2", "data.source_len=9"), r"divide data\.source_len=9"),
        ((*FAMILIES["original"], "parallel.tp=4", "model.kv_heads=2"), r"at most model\.kv_heads=2"),
        ((*FAMILIES["original"], "data.mask_documents=false"), "must be true"),
        ((*FAMILIES["original"], "model.sliding_window=4"), "for decoder-only models"),
        (ORIGINAL, r"learns from sources and targets.*data\.target_path"),
        (
            (*ORIGINAL, PAIRS[0], "data.target_path=text.txt"),
            r"source\.txt, line \d+ has no counterpart: text\.txt has fewer",
        ),
        ((*ORIGINAL, PAIRS[0], "data.target_path=nowhere"), "nowhere is none"),
        ((*FAMILIES["original"], "model.features=3"), r"line 1: the prompt is text, and model\.features=3"),
        ((*FRAMES, "data.path=ragged.jsonl"), r"line 1: 'audio' is .* equally many finite numbers"),
        ((*FRAMES, "data.path=wide.jsonl"), r"frames of 4 features, and model\.features=3"),
        ((*FRAMES[-2:], "data.path=wide.jsonl"), r"frames of 4 features, and model\.features=0"),
        ((*FAMILIES["original"], "data.val_path=text.txt"), r"data\.val_path=text\.txt: .*data\.val_target_path"),
        ((*FAMILIES["bert"], *PAIRS), "learns from plain text"),
        ((*FAMILIES["bert"], "eval.sample=true"), r"writes no eval\.sample"),
        (("data.source_len=9",), r"is for a model with model\.encoder_layers"),
    ],
)
def test_what_is_unsupported_is_refused_at_the_start(pairs, overrides, message):
    Path("ragged.jsonl").write_text('{"audio": [[1, 2, 3], [1]], "words": "a"}\n')
    Path("wide.jsonl").write_text('{"audio": [[1, 2, 3, 4]], "words": "a"}\n')
    with pytest.raises(SystemExit, match=message):
        train_here(*overrides)


def test_an_encoder_alone_does_not_generate(workspace):
    train_here(*FAMILIES["bert"], "run.dir=run", "train.steps=1")
    with pytest.raises(SystemExit, match="cannot continue a text"):
        in_process(generate.run, "run.dir=run")


def test_the_split_counts_what_each_side_costs(capsys):
    settings = "model=transformer_base", "cluster.gpu=h100", "cluster.gpus=2", "parallel.pp=2", "parallel.schedule=1f1b"
    splits = [
        json.loads(printed_by(plan, capsys, *settings, *lengths, "plan.json=true"))["layouts"][0]["split"]
        for lengths in (("data.source_len=1024", "data.seq_len=32"), ("data.source_len=32", "data.seq_len=1024"))
    ]
    assert splits == [[3, 9], [9, 3]]


@pytest.mark.parametrize(("model", "precision"), [("t5_small", "fp32"), ("t5_small", "bf16"), ("bert_base", "bf16")])
def test_the_plan_holds_in_a_dry_run(workspace, capsys, model, precision):
    settings = f"model={model}", "data.seq_len=256", "train.batch_size=8", "model.dropout=0", "cluster.gpus=1"
    settings += f"train.precision={precision}", "cluster.gpu.bf16_flops=1e9"  # this CPU may have no rate of its own
    found = json.loads(printed_by(plan, capsys, *settings, "plan.dry_run=true", "plan.json=true"))
    assert found["dry_run"][0]["peak_bytes"] == pytest.approx(found["layouts"][0]["memory_bytes"], rel=0.1)
