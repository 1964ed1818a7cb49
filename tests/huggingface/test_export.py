import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import GenerationConfig

from shardline.launch import eval as eval_command
from shardline.launch import export
from shardline.train import export as writer
from shardline.train import rank

from ..commands import SMALL, column, in_process, printed_by, shardline, train_here, train_on
from ..families import CHATML, CONFIGS, small_bpe, their_tokenizer, theirs

TEXTS = ["The first of the texts.", "naïve 文字 007", "And a third,\nof two lines."]


def tensors_in(folder):
    return {key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()}


def write_texts():
    Path("val.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))


def their_loss(folder):
    """Each text alone, and its EOS."""
    model, tokenizer = theirs(folder), their_tokenizer(folder)
    rows = [torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]]) for text in TEXTS]
    targets = sum(row.shape[1] - 1 for row in rows)
    return sum(model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows) / targets, targets


def evaluated(capsys, *overrides):
    return json.loads(printed_by(eval_command, capsys, *overrides).splitlines()[-1])


@pytest.mark.parametrize("name", CONFIGS)
def test_load_then_export_gives_the_same_model(workspace, saved_model, monkeypatch, name):
    monkeypatch.setattr(writer, "FILE_BYTES", 100_000)
    source = saved_model(name)
    in_process(export.run, f"model.pretrained={source}", "export.dir=out")
    assert len(list(workspace.glob("out/*.safetensors"))) > 1
    torch.testing.assert_close(tensors_in("out"), tensors_in(source), rtol=0, atol=0)

    tokens = torch.arange(200)[None]
    assert type(theirs("out")) is type(theirs(source))
    assert theirs("out")(tokens).logits.equal(theirs(source)(tokens).logits)
    assert "rope_parameters" not in json.loads(Path("out/config.json").read_text())  # transformers 4 ignores that
    assert GenerationConfig.from_pretrained("out").eos_token_id == [0, 2]
    messages = [{"role": "user", "content": TEXTS[1]}]
    assert their_tokenizer("out").apply_chat_template(messages) == their_tokenizer(source).apply_chat_template(messages)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_with_real_weights_too(workspace, download, name):
    in_process(export.run, f"model.pretrained={download(name)}", "export.dir=out")
    weights = {key: value for key, value in tensors_in(download(name)).items() if not key.endswith(".attn.bias")}
    exported = {key.removeprefix("transformer."): value for key, value in tensors_in("out").items()}
    torch.testing.assert_close(exported, weights, rtol=0, atol=0)
    assert their_tokenizer("out")(TEXTS).input_ids == their_tokenizer(download(name))(TEXTS).input_ids


def test_after_training_on_a_grid_transformers_gets_the_loss_that_eval_prints(workspace, ranks, saved_model, capsys):
    write_texts()
    grid = ["parallel.tp=2", "parallel.pp=2", "train.device=cpu"]
    settings = ["data.path=text.txt", "data.seq_len=64", "train.steps=5", "train.compile=false", "optim.lr=0.003"]
    settings += [f"model.pretrained={saved_model('llama3')}", "run.dir=run"]
    train_on(ranks, 4, *settings, *grid, command=partial(in_process, rank.run))
    in_process(export.run, "run.dir=run", "export.dir=out")
    loss, targets = their_loss("out")
    assert loss != pytest.approx(their_loss(saved_model("llama3"))[0], abs=0.01)

    on_a_grid = json.loads(shardline("eval", "run.dir=run", "data.val_path=val.jsonl", *grid).stdout.splitlines()[-1])
    for result in (on_a_grid, evaluated(capsys, "run.dir=run", "data.val_path=val.jsonl")):
        assert result == pytest.approx({"val_loss": loss, "perplexity": math.exp(loss), "tokens": targets}, rel=1e-5)


@pytest.mark.parametrize(
    "shape, family",
    [
        ("", "llama"),
        ("model.heads=6 model.head_dim=8", "mistral"),
        ("model.sliding_window=5 model.dropout=0.5", "mistral"),
        ("model.qkv_bias=true", "qwen2"),
        ("model.qk_norm=true data.tokenizer=bpe data.bpe_size=300", "qwen3"),
        ("model=gpt2 model.heads=4 model.vocab_size=0", "gpt2"),
    ],
)
def test_a_model_trained_from_scratch_exports_with_its_tokenizer(workspace, capsys, shape, family):
    write_texts()
    train_here("run.dir=run", "data.seq_len=128", "data.chat_template=plain", *shape.split())
    in_process(export.run, "run.dir=run", "export.dir=out")
    model, tokenizer = theirs("out"), their_tokenizer("out")
    assert model.config.model_type == family
    assert model.get_input_embeddings().num_embeddings == len(tokenizer)
    assert tokenizer.decode(tokenizer(TEXTS[1]).input_ids) == TEXTS[1]
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False).startswith("<|user|>")
    result = evaluated(capsys, "run.dir=run", "data.val_path=val.jsonl")
    assert (result["val_loss"], result["tokens"]) == pytest.approx(their_loss("out"), rel=1e-5)


def test_eval_defaults_to_the_runs_own_validation_and_takes_all_of_it(workspace, capsys):
    train_here("run.dir=run", "eval.max_rows=999", "checkpoint.every=3", "eval.every=3")
    losses = [evaluated(capsys, "run.dir=run", f"checkpoint.step={step}")["val_loss"] for step in (3, 6)]
    assert losses == pytest.approx(column("run", "val_loss")[2::3], rel=1e-6)
    everything = evaluated(capsys, "run.dir=run", "data.val_path=text.txt", "eval.max_rows=1")
    assert everything["tokens"] == len(Path("text.txt").read_bytes())
    assert "rows of 256" in printed_by(eval_command, capsys, "run.dir=run", "data.seq_len=256")


def test_a_config_file_counts_even_where_it_gives_a_default(workspace, saved_model, capsys):
    Path("mine.yaml").write_text("defaults: [shardline, _self_]\nmodel:\n  sliding_window: null")
    settings = [f"model.pretrained={saved_model('mistral')}", "data.path=text.txt"]
    variants = [], ["model.sliding_window=null"], ["-cd", workspace, "-cn", "mine"]
    windowed, typed, in_a_file = (evaluated(capsys, *settings, *each) for each in variants)
    assert windowed != typed == in_a_file


def test_every_named_template_is_exported(workspace):
    small_bpe(chat_template={"default": CHATML, "tool_use": "tools" + CHATML}).save_pretrained("tokenizer")
    train_here("run.dir=run", "data.tokenizer=tokenizer")
    in_process(export.run, "run.dir=run", "export.dir=out")
    assert their_tokenizer("out").chat_template == their_tokenizer("tokenizer").chat_template


def test_export_can_round_to_bf16(workspace):
    train_here("run.dir=run")
    for dtype in ("null", "bf16"):
        in_process(export.run, "run.dir=run", f"export.dir={dtype}-out", f"export.dtype={dtype}")
    rounded = {key: value.bfloat16() for key, value in tensors_in("null-out").items() if value.dtype == torch.float32}
    torch.testing.assert_close(tensors_in("bf16-out"), rounded, rtol=0, atol=0)


def test_only_an_untouched_export_of_the_same_run_is_replaced(workspace):
    train_here("run.dir=run", "checkpoint.every=3")
    train_here("run.dir=other")
    Path("out").mkdir()
    in_process(export.run, "run.dir=run", "export.dir=out", "checkpoint.step=3")
    earlier = tensors_in("out")["lm_head.weight"].clone()
    in_process(export.run, "run.dir=run", "export.dir=out")
    assert not tensors_in("out")["lm_head.weight"].equal(earlier)

    def refused(*overrides):
        before = {path: path.read_bytes() for path in workspace.rglob("*") if path.is_file()}
        with pytest.raises(SystemExit, match=r"export\.dir=.* (holds something other|is a file)"):
            in_process(export.run, *overrides)
        assert before == {path: path.read_bytes() for path in workspace.rglob("*") if path.is_file()}

    Path("run").rename("moved")
    Path("other").rename("run")
    refused("run.dir=run", "export.dir=out")
    Path("run").rename("other")
    Path("moved").rename("run")
    refused("model.pretrained=out", "export.dir=out")
    for taken in ("run", ".", "text.txt"):
        refused("run.dir=run", f"export.dir={taken}")
    Path("out/README.md").write_text("mine")
    refused("run.dir=run", "export.dir=out")


@pytest.mark.parametrize(
    "settings, message",
    [
        ("model.norm=layer", r"The nearest, llama, has no model\.norm=layer"),
        ("model.qkv_bias=true data.tokenizer=bpe data.bpe_size=900", "AutoTokenizer would cut text into other tokens"),
    ],
)
def test_a_model_that_transformers_would_run_differently_is_refused(workspace, settings, message):
    train_here("run.dir=run", *settings.split())
    with pytest.raises(SystemExit, match=message):
        in_process(export.run, "run.dir=run", "export.dir=out")
    assert not list(workspace.glob("*out*"))


def test_eval_needs_a_model_and_a_text(workspace, saved_model):
    with pytest.raises(SystemExit, match="Name the model"):
        in_process(eval_command.run, *SMALL)
    with pytest.raises(SystemExit, match=r"data\.val_path=FILE"):
        in_process(eval_command.run, f"model.pretrained={saved_model('gpt2')}")
