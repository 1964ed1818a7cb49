"""T5 and BERT against transformers."""

import json
from pathlib import Path

import pytest
import torch

from shardline.launch import eval as evaluate
from shardline.launch import export, generate
from shardline.model.batch import Batch
from shardline.model.parameters import placed_weights
from shardline.model.transformer import Transformer
from shardline.train.pretrained import Pretrained

from ..commands import in_process, printed_by, train_here
from ..families import small_bpe, their_tokenizer

T5 = {"d_model": 48, "d_kv": 8, "d_ff": 64, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 3, "eos_token_id": 0, "pad_token_id": 3}
BERT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
RANDOM = {"t5": ("t5", T5), "bert": ("bert", BERT)}
REAL = {"t5": "google-t5/t5-small", "bert": "google-bert/bert-base-uncased"}
TEXTS = [
    "The house is wonderful.",
    "Two young men are standing near many bushes, and one of them is looking at his hands while the other waits.",
    "A dog runs.",
]


def theirs(folder):
    from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

    is_t5 = json.loads(Path(folder, "config.json").read_text())["model_type"] == "t5"
    loader = AutoModelForSeq2SeqLM if is_t5 else AutoModelForMaskedLM
    model, info = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"], info
    return model.eval().requires_grad_(False)


def ours(folder):
    origin = Pretrained(str(folder))
    model = Transformer(origin.spec)
    origin.weights().load(placed_weights(model))
    return model.eval().requires_grad_(False)


@pytest.fixture(params=[*RANDOM, *(pytest.param(name, marks=pytest.mark.hub) for name in REAL.values())])
def folder(request, tmp_path, download):
    if request.param not in RANDOM:
        return download(request.param)
    from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

    torch.manual_seed(0)
    family, settings = RANDOM[request.param]
    loader = AutoModelForSeq2SeqLM if family == "t5" else AutoModelForMaskedLM
    model = loader.from_config(AutoConfig.for_model(family, vocab_size=403, **settings)).requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(tmp_path / "random")
    small_bpe(mask_token="<s>").save_pretrained(tmp_path / "random")
    return tmp_path / "random"


def largest_gap(our_folder, their_folder):
    """Over padded rows, some longer than T5's relative positions reach."""
    model, reference = ours(our_folder), theirs(their_folder)
    torch.manual_seed(0)
    tokens, labels = torch.randint(4, 250, (2, 3, 150))
    lengths, label_lengths = torch.tensor([150, 9, 70]), torch.tensor([20, 150, 1])
    real, real_labels = (torch.arange(150) < each[:, None] for each in (lengths, label_lengths))
    if not model.spec.encoder_layers:
        return (model.logits(Batch.padded(tokens, lengths)) - reference(tokens, real).logits)[real].abs().max()
    logits = model.logits(Batch.padded(labels, label_lengths)._replace(source=Batch.padded(tokens, lengths)))
    return (logits - reference(tokens, real, labels).logits)[real_labels].abs().max()


def test_logits_match_and_survive_an_export(workspace, folder):
    assert largest_gap(folder, folder) < 1e-4
    in_process(export.run, f"model.pretrained={folder}", "export.dir=again")
    assert largest_gap(folder, "again") < 1e-4
    assert their_tokenizer("again")(TEXTS).input_ids == their_tokenizer(folder)(TEXTS).input_ids


@pytest.mark.hub
def test_t5_translates_as_in_transformers(workspace, download, capsys):
    folder = download(REAL["t5"])
    model, tokenizer = theirs(folder), their_tokenizer(folder)
    for text in TEXTS:
        prompt = f"translate English to German: {text}"
        expected = model.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=60)
        settings = f"model.pretrained={folder}", f"generate.prompt={prompt}", "generate.temperature=0"
        assert printed_by(generate, capsys, *settings) == tokenizer.decode(expected[0], skip_special_tokens=True) + "\n"


@pytest.mark.hub
def test_t5_fills_in_spans(workspace, download, capsys):
    folder, prompt = download(REAL["t5"]), "The <extra_id_0> walks in <extra_id_1> park"
    tokenizer = their_tokenizer(folder)
    ids = theirs(folder).generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=5)[0, 1:]
    settings = f"model.pretrained={folder}", "data.parse_special_tokens=true", "generate.max_new_tokens=5"
    found = printed_by(generate, capsys, *settings, f"generate.prompt={prompt}</s>", "generate.temperature=0")
    assert found == tokenizer.decode(ids) + "\n" and "<extra_id_1>" in found


@pytest.mark.hub
def test_t5_has_the_loss_of_transformers_on_packed_pairs(workspace, download, capsys):
    folder, targets = download(REAL["t5"]), ["Das Haus ist wunderbar.", "Zwei junge Männer stehen.", "Ein Hund rennt."]
    Path("en").write_text("\n".join(TEXTS), encoding="utf-8")
    Path("de").write_text("\n".join(targets), encoding="utf-8")
    prefix = "translate English to German: "
    settings = (
        f"model.pretrained={folder}",
        "data.val_path=en",
        "data.val_target_path=de",
        f"data.prompt_prefix={prefix}",
    )
    found = json.loads(printed_by(evaluate, capsys, *settings, "data.seq_len=64").splitlines()[-1])
    batch = their_tokenizer(folder)(
        [prefix + text for text in TEXTS], text_target=targets, padding=True, return_tensors="pt"
    )
    batch["labels"][batch["labels"] == 0] = -100
    assert found["tokens"] == (batch["labels"] != -100).sum()
    assert found["val_loss"] == pytest.approx(theirs(folder)(**batch).loss.item(), abs=1e-4)


@pytest.mark.hub
def test_bert_knows_most_of_the_tokens_that_are_masked(workspace, download, capsys):
    Path("plain.txt").write_text(" ".join(TEXTS * 20))
    settings = f"model.pretrained={download(REAL['bert'])}", "data.val_path=plain.txt", "data.seq_len=128"
    assert json.loads(printed_by(evaluate, capsys, *settings).splitlines()[-1])["val_loss"] < 1


@pytest.mark.parametrize(
    "settings",
    [
        "model=bert_base model.heads=4 model.vocab_size=0",
        "model=t5_small model.encoder_layers=2 model.vocab_size=0 data.target_path=text.txt",
        "model=t5_small model.encoder_layers=2 model.vocab_size=0 data.target_path=text.txt model.activation=geglu "
        "model.tie_embeddings=false model.scale_head=false",
    ],
    ids=["bert", "t5", "t5-v1.1"],
)
def test_a_run_from_scratch_exports(workspace, capsys, settings):
    train_here(*settings.split(), "run.dir=run", "train.steps=30")
    in_process(export.run, "run.dir=run", "export.dir=out")
    assert largest_gap("out", "out") < 1e-4
    before, after = (
        json.loads(printed_by(evaluate, capsys, *source).splitlines()[-1])
        for source in (
            ["run.dir=run"],
            ["model.pretrained=out", "data.path=text.txt", "data.seq_len=32", *settings.split()[3:4]],
        )
    )
    assert before == pytest.approx(after, abs=1e-5)
    if "t5" in settings:
        model, tokenizer = theirs("out"), their_tokenizer("out")
        ids = model.generate(torch.tensor([[*b"The", 256]]), max_new_tokens=9)[0]
        options = "run.dir=run", "generate.prompt=The", "generate.temperature=0", "generate.max_new_tokens=9"
        assert printed_by(generate, capsys, *options) == tokenizer.decode(ids, skip_special_tokens=True) + "\n"
    else:
        assert their_tokenizer("out").mask_token_id == 257
