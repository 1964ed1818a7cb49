"""Each mistake ends the run before training, with one message that names the setting and values that would work."""

import pytest
import torch
from filelock import FileLock

from shardline.launch import generate, train
from shardline.model.layers import Block

from ..commands import SMALL, TORCHRUN, in_process, python_module, shardline, train_here


@pytest.mark.parametrize(
    "overrides, message",
    [
        ("parallel.tp=3", r"parallel\.tp=3 .* Choose parallel\.tp from: 1, 2, 4\.$"),
        ("parallel.tp=2 data.seq_len=33", r"data\.seq_len=33\. Choose parallel\.tp from: 1, 3\.$"),
        ("parallel.tp=8", r"at most model\.heads=4"),
        ("train.steps=5 train.epochs=1", r"only one of train\.steps"),
        ("data.prompt_field=q", r"go together"),
        ("data.mix=[{path:text.txt,weight:0}]", r"a weight above 0"),
        ("data.mix=[{path:text.txt,wieght:2}]", r"wieght"),
        ("parallel.pp=6", r"Choose parallel\.pp from 1 to 5"),
        ("parallel.dp=3", r"train\.batch_size from: 15, 18, \.\.\., or parallel\.dp from: 1, 2, 4, 8, 16"),
        ("train.micro_batch_size=3", r"Choose train\.micro_batch_size from: 1, 2, 4, 8, 16"),
        ("parallel.pp=2 train.micro_batch_size=16", r"Choose train\.micro_batch_size from: 1, 2, 4, 8\."),
        ("parallel.pp=4 train.batch_size=2", r"Choose train\.batch_size from: 4, 8, 12"),
        ("parallel.cp=3", r"Choose parallel\.cp from: 1, 2, 4, 8,"),
        ("parallel.pp=2 parallel.split=[1,1,2]", r"has 3 stage\(s\)\. With parallel\.pp=2 .* must have 2\."),
        ("parallel.pp=2 parallel.schedule=interleaved parallel.split=[2,2]", r"must have 4, 6, \.\.\."),
        ("parallel.split=[2,2]", r"parallel\.pp=1 .* must have 1\."),
        ("parallel.pp=2 parallel.split=[1,2]", r"share out the model's 4 blocks"),
        ("parallel.pp=2 parallel.split=[5,-1]", r"share out the model's 4 blocks"),
        ("parallel.pp=3 parallel.split=[2,0,2]", r"Only the first stage and the last may have none"),
        ("parallel.dp=4 parallel.zero_ranks=3", r"Choose parallel\.zero_ranks from: 1, 2, 4\."),
        ("parallel.zero=0 parallel.hybrid=true", r"parallel\.zero=0 shards nothing"),
        ("parallel.offload=true", r"needs parallel\.engine=deepspeed"),
        ("parallel.deepspeed_config=a.json", r"needs parallel\.engine=deepspeed"),
        ("parallel.engine=deepspeed", r"cannot run Muon.*optim=adamw"),
        ("parallel.engine=deepspeed optim=muon", r"cannot run Muon"),
        ("parallel.engine=deepspeed parallel.pp=2", r"has no pipeline \(parallel\.pp=2\)"),
        ("parallel.engine=deepspeed parallel.zero=0", r"has no replicated mode"),
        ("parallel.engine=deepspeed parallel.dp=4 parallel.zero_ranks=2", r"has no hybrid sharding"),
        ("parallel.engine=deepspeed optim=adamw parallel.deepspeed_config=a.json", r"Cannot read .*a\.json: No such"),
        ("parallel.schedule=fast", r"Choose from: gpipe, 1f1b"),
        ("parallel.zero=4", r"parallel\.zero=4 is out of range"),
        ("train.stpes=3", r"no setting train\.stpes\. Did you mean train\.steps\?"),
        ("+train.stpes=3", r"no setting train\.stpes\. Did you mean train\.steps\?"),
        ("steps=3", r"no setting steps\."),
        ("model=llama9", r"Choose from: bert_base, gpt2, llama2_13b"),
        ("train.steps=many", r"train\.steps: .*'many'.*whole number"),
        ("train.steps=0", r"train\.steps=0 is out of range"),
        ("optim.lr=nan", r"optim\.lr=nan is out of range"),
        ("model.heads=3", r"model\.heads from: 1, 2, 4, 8"),
        ("model.kv_heads=3", r"model\.kv_heads from: 1, 2, 4"),
        ("model=gpt2 data.seq_len=2048", r"model\.max_positions=1024"),
        ("data.path=test.txt", r"data\.path=test\.txt matches no file.*holds: text\.txt"),
        ("data.val_path=nowhere/*.txt", r"data\.val_path=nowhere/\*\.txt matches no file"),
        ("train.steps 5", r"Cannot read the override train\.steps"),
        ("optim.lr=1,2", r"--multirun"),
    ],
)
def test_the_launcher_refuses(workspace, overrides, message):
    with pytest.raises(SystemExit, match=message):
        in_process(train.run, "train.device=cpu", *overrides.split())
    assert [path.name for path in workspace.iterdir()] == ["text.txt"]


@pytest.mark.parametrize(
    "overrides, message",
    [
        ("parallel.tp=2", r"needs 2 ranks, but there are 1"),
        ("model.vocab_size=100", r"has 257 tokens, but model\.vocab_size=100"),
        ("data.tokenizer=./nowhere", r"data\.tokenizer=\./nowhere: no tokenizer can be loaded"),
        ("model.dim=65536 model.layers=1000", r"needs over [\d,]+ GiB of memory on each rank.*parallel\.tp"),
        ("train.precision=fp8", r"fp8 needs a GPU"),
        ("run.dir=text.txt", r"Cannot write to run\.dir=text\.txt"),
        ("train.init_from=nowhere", r"train\.init_from=nowhere holds no checkpoint"),
    ],
)
def test_a_rank_refuses(workspace, overrides, message):
    with pytest.raises(SystemExit, match=message):
        train_here(*overrides.split())


def test_more_ranks_than_gpus(workspace, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(
        SystemExit, match=r"4 ranks on this machine, which has 2 GPU.*one of: 1, 2; or set train.device"
    ):
        in_process(train.run, "parallel.tp=2", "parallel.pp=2")


def test_no_compiler(workspace, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit, match=r"no-such-compiler.*train\.compile=false"):
        train_here("train.compile=true")


def test_out_of_memory_names_the_settings(workspace, monkeypatch):
    def fail_as_a_schedule_does(*_):
        raise RuntimeError("stage failed") from torch.OutOfMemoryError()

    monkeypatch.setattr(Block, "forward", fail_as_a_schedule_does)
    with pytest.raises(SystemExit, match=r"ran out of memory\. Lower train\.micro_batch_size"):
        train_here()


def test_so_does_a_failed_allocation_on_the_cpu(workspace, monkeypatch):
    monkeypatch.setattr(Block, "forward", lambda *_: torch.empty(2**58))
    with pytest.raises(SystemExit, match=r"ran out of memory.*parallel\.recompute=full"):
        train_here()


def test_generate_needs_a_checkpoint(workspace):
    with pytest.raises(SystemExit, match=r"run\.dir=nowhere holds no checkpoint"):
        in_process(generate.run, "run.dir=nowhere")


def test_torchrun_shows_a_mistake_once(workspace):
    stderr = python_module(
        *TORCHRUN, "--nproc-per-node=2", "-m", "shardline.train", "parallel.ttp=2", succeed=False
    ).stderr
    assert stderr.count("There is no setting parallel.ttp") == 1
    assert "shardline/" not in stderr.split("ChildFailedError")[0]  # torchrun's own report is all that follows


def test_a_second_job_on_a_live_run_gets_one_line(workspace):
    (workspace / "run").mkdir()
    with FileLock("run/.lock"):
        result = shardline("train", *SMALL, "data.path=text.txt", "run.dir=run", "parallel.dp=2", succeed=False)
    assert result.stderr == "error: Another job is using run.dir=run. Wait for it, or choose another run.dir.\n"
