import json
import shutil

import numpy as np
import pytest

from shardline.parallel.layout import Layout
from shardline.train.checkpoint import store
from shardline.train.checkpoint.tensors import load_tensors, save_tensors

from ..commands import column, metrics, train_here
from ..parallel.harness import Case, assemble, build_engine, microbatches, snapshot
from ..samples import GPT2


def train_and_save(device, case, folder):
    engine = build_engine(device, case)
    for step in range(3):
        engine.step(microbatches(engine, case, step), 3e-3)
    save_tensors(engine.state(), folder)
    return carry_on(engine, case)


def load_and_train(device, case, folder):
    engine = build_engine(device, case)
    load_tensors(engine.state(), folder)
    engine.updates = 3
    return carry_on(engine, case)


def carry_on(engine, case):
    state = snapshot(engine.state())
    losses = [engine.step(microbatches(engine, case, step), 3e-3).loss for step in range(3, 8)]
    return state, losses, snapshot(engine.model.weights())


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_checkpoint_continues_on_other_layouts(run_on, tmp_path, optimizer):
    def run(function, layout):
        results = run_on(layout.ranks, function, Case(GPT2, layout, optimizer=optimizer), tmp_path)
        assemble(each for *_, final in results for each in final)  # the tied copies are still equal
        return assemble(each for state, *_ in results for each in state), results[0][1]

    saved, losses = run(train_and_save, Layout(tp=2, pp=2, dp=2))
    assert saved["embedding.weight"].shape == (257, 32)
    for layout in (Layout(), Layout(dp=4, zero=3), Layout(pp=2, dp=2, zero=0)):
        loaded, continued = run(load_and_train, layout)
        np.testing.assert_equal(loaded, saved)
        assert continued == pytest.approx(losses, abs=1e-4, rel=0)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_resumed_run_is_the_uninterrupted_one_to_the_bit(workspace, optimizer):
    settings = [f"optim={optimizer}", "model.dropout=0.1", "checkpoint.every=2"]
    train_here(*settings, "run.dir=whole")
    train_here(*settings, "run.dir=parts", "train.stop_at=3")
    assert column("parts", "step") == [1, 2, 3]
    # As a kill would leave it: a step that no checkpoint kept, half a line, and half a save.
    (workspace / "parts/checkpoints/step-3").rename("parts/checkpoints/partial")
    with open("parts/metrics.jsonl", "a") as file:
        file.write('{"step": 4, "lo')
    train_here(*settings, "run.dir=parts")
    for key in ("step", "loss", "grad_norm", "lr", "tokens", "val_loss"):
        assert column("parts", key) == column("whole", key)


def test_the_newest_steps_are_kept(workspace):
    train_here("run.dir=run", "train.steps=11", "checkpoint.every=1")
    assert sorted(path.name for path in (workspace / "run/checkpoints").iterdir()) == ["step-10", "step-11"]


def test_a_failed_save_leaves_the_checkpoint_before(workspace, monkeypatch):
    train_here("run.dir=run", "checkpoint.keep=1", "train.stop_at=2")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(store, "_sync", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        train_here("run.dir=run", "checkpoint.keep=1")
    assert store.saved_steps(workspace / "run") == [2]


def test_running_a_finished_job_again_changes_nothing(workspace, capsys):
    def files():
        return {path: path.read_bytes() for path in (workspace / "runs").rglob("*") if path.is_file()}

    train_here()
    before = files()
    train_here("train.micro_batch_size=1")
    assert "has reached step 6 already" in capsys.readouterr().out
    assert files() == before


def test_a_finished_run_without_its_checkpoints_is_not_overwritten(workspace):
    train_here("run.dir=run")
    shutil.rmtree("run/checkpoints")
    before = metrics("run")
    with pytest.raises(SystemExit, match="holds a finished run"):
        train_here("run.dir=run", "optim.lr=0.1")
    assert metrics("run") == before


def test_a_users_own_files_are_not_overwritten(workspace):
    (workspace / "config.yaml").write_text("mine: 1")
    with pytest.raises(SystemExit, match=r"config\.yaml that is not shardline's"):
        train_here("run.dir=.")
    assert (workspace / "config.yaml").read_text() == "mine: 1"


def test_a_resume_shows_what_changed_and_does_not_read_its_own_folder(workspace, capsys):
    train_here("data.path=.", "run.dir=run", "optim.lr=0.001", "train.stop_at=2")
    train_here("data.path=.", "run.dir=run", "optim.lr=0.002")
    assert "Changed settings: optim.lr was 0.001 and is now 0.002." in capsys.readouterr().out


@pytest.mark.parametrize(
    "change, message",
    [
        ("model.ffn_dim=48", "model.ffn_dim was 64 and is now 48"),
        ("data.path=other.txt", r"the text of data.path was.*train\.init_from=run"),
        ("optim=muon", r"optim was adamw and is now muon.*train\.init_from=run"),
    ],
)
def test_a_different_run_is_refused(workspace, change, message):
    (workspace / "other.txt").write_text("other text " * 100)
    train_here("run.dir=run", "optim=adamw", "train.stop_at=1")
    with pytest.raises(SystemExit, match=message):
        train_here("run.dir=run", change)


def test_init_from_takes_the_weights_and_nothing_else(workspace):
    train_here("run.dir=first")
    train_here("run.dir=second", "train.init_from=first", "optim.lr=0", "train.steps=2", "data.seq_len=32")
    assert column("second", "step") == [1, 2]
    assert metrics("second")[-1]["val_loss"] == metrics("first")[-1]["val_loss"]


def test_a_later_format_is_refused(workspace):
    train_here("run.dir=run", "train.stop_at=1")
    path = workspace / "run/checkpoints/step-1/state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": store.FORMAT + 1}))
    with pytest.raises(SystemExit, match="Upgrade"):
        train_here("run.dir=run")


def test_a_checkpoint_carries_its_tokenizer(workspace, tokenizer_folder):
    shutil.copytree(tokenizer_folder, "words")
    (workspace / "text.txt").write_text("w5 w69999 " * 200)
    train_here("run.dir=run", "data.tokenizer=words", "train.steps=1")
    shutil.rmtree("words")
    assert store.open_checkpoint("run.dir", workspace / "run").tokenizer().encode(["w69999"])[0].tolist() == [0, 69_999]
