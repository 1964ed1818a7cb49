import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from shardline.conf.convert import DEFAULTS, flatten, to_yaml
from shardline.launch import generate

from ..commands import SMALL, TORCHRUN, column, compose, in_process, python_module, shardline, train_here

ROOT = Path(__file__).parents[2]


def test_both_launchers_continue_one_run_on_other_layouts(workspace):
    train_here("run.dir=alone")
    settings = [*SMALL, "data.path=text.txt", "run.dir=moved"]
    first = shardline("train", *settings, "parallel.tp=2", "parallel.pp=2", "train.stop_at=3")
    assert first.stdout.count("on 4 CPU ranks") == 1
    assert first.stderr == ""
    second = python_module(*TORCHRUN, "--nproc-per-node=2", "-m", "shardline.train", *settings)
    assert "dp=2" in second.stdout
    for key in ("step", "lr", "tokens"):
        assert column("moved", key) == column("alone", key)
    assert column("moved", "loss") == pytest.approx(column("alone", "loss"), abs=1e-4, rel=0)
    assert column("moved", "val_loss")[-1] == pytest.approx(column("alone", "val_loss")[-1], abs=1e-4, rel=0)


def test_a_sweep_gives_each_job_a_folder_even_over_layouts_and_past_a_failure(workspace):
    result = shardline("train", "--multirun", *SMALL, "data.path=text.txt", "parallel.tp=1,3,2", succeed=False)
    assert re.fullmatch(r"error: parallel.tp=3 .*\nerror: 1 of the sweep's jobs failed.\n", result.stderr)
    [one], [two] = (list(workspace.glob(f"runs/*/parallel.tp-{tp}")) for tp in (1, 2))
    assert column(two, "loss") == pytest.approx(column(one, "loss"), abs=1e-4, rel=0)


@pytest.mark.parametrize("flag", ["--config-dir", "--config-path"])
def test_users_bring_their_own_config_folder(workspace, flag):
    (workspace / "mine/model").mkdir(parents=True)
    (workspace / "mine/model/wide.yaml").write_text("dim: 96\nheads: 6\n")
    (workspace / "mine/trial.yaml").write_text("defaults: [shardline, _self_]\ntrain:\n  steps: 7\n")
    config = compose(flag, workspace / "mine", "--config-name", "trial", "model=wide", "train.seed=3")
    assert (config.model.head_dim, config.train.steps, config.train.seed) == (16, 7, 3)


def test_a_saved_config_reads_back_the_same(workspace):
    config = compose("model=llama3_1b", "optim=muon")
    config = replace(config, wandb=replace(config.wandb, name=r"${oc.env:HOME} \${x} é: [1, 2]", project="007"))
    (workspace / "saved.yaml").write_text(to_yaml(config), encoding="utf-8")
    assert compose("--config-dir", workspace, "--config-name", "saved") == config
    with pytest.raises(SystemExit, match="fixes its groups"):
        compose("--config-dir", workspace, "--config-name", "saved", "optim=adamw")


@pytest.mark.parametrize("text", ["données (1).txt", "2027_01_02", "1.50", "true", "a, b?", "it's C:\\", "[x]\n=", ""])
def test_text_stays_text(text):
    config = compose(f"data.path={text}", f"generate.prompt={text}${{x}}")
    assert (config.data.path, config.generate.prompt) == (text, text + "${x}")


def test_hydras_own_syntax_still_works_in_text(workspace, monkeypatch):
    monkeypatch.setenv("PLACE", "there")
    config = compose("run.dir=${oc.env:PLACE}/${train.seed}", "data.path=null", "generate.prompt='a, b'")
    assert (config.run.dir, config.data.path, config.generate.prompt) == ("there/0", None, "a, b")
    jobs = []
    in_process(jobs.append, "--multirun", "hydra.sweep.dir=.", "data.path=é.txt,007")
    assert [job.data.path for job in jobs] == ["é.txt", "007"]


def test_generate_continues_what_was_learnt(workspace, capsys):
    (workspace / "text.txt").write_text("abcdefg" * 500)
    train_here("run.dir=run", "train.steps=60", "optim.lr=0.01")
    capsys.readouterr()
    in_process(
        generate.run, "run.dir=run", "generate.prompt=abc", "generate.temperature=0", "generate.max_new_tokens=40"
    )
    assert capsys.readouterr().out == ("defgabc" * 6)[:40] + "\n"


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "shardline.launch", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "train" in result.stdout
    assert not re.search(r"\| +(torch|numpy|wandb|transformers)\b", result.stderr)


@pytest.mark.parametrize("arguments, code", [("plan cluster.gpu=h100", 0), ("train --help", 141)])
def test_a_reader_that_has_gone_causes_no_traceback(arguments, code):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "shardline.launch", *arguments.split()]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (code, "")


def test_the_reference_lists_every_setting():
    listed = re.findall(r"^\| `(\w+\.[\w.]+)` \|", (ROOT / "docs/configuration.md").read_text(encoding="utf-8"), re.M)
    assert sorted(listed) == sorted(key for key, _ in flatten(DEFAULTS))
