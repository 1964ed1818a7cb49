import json
import random
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from shardline.launch import plan
from shardline.model.errors import UserError
from shardline.model.spec import divisors
from shardline.parallel.layout import RECOMPUTE_MODES, Layout
from shardline.parallel.memory import USABLE_MEMORY, estimate_memory, rank_memory
from shardline.parallel.stages import describe
from shardline.parallel.validity import check_layout
from shardline.train.planning import planner_for

from ..commands import SMALL, column, in_process, printed_by, shardline, train_here, train_on
from ..train.test_job import H100, job_for

LARGE = "model=llama2_70b", "cluster.gpu=h100", "data.seq_len=4096", "train.batch_size=1024"


def report(capsys, *overrides):
    return json.loads(printed_by(plan, capsys, *overrides, "plan.json=true"))


def planner_of(*overrides):
    found = []
    in_process(lambda config: found.append(planner_for(config)), *overrides)
    return found[0]


def test_a_preset_needs_neither_torch_nor_any_file(workspace):
    command = [sys.executable, "-X", "importtime", "-m", "shardline.launch", "plan", *LARGE, "cluster.gpus=16384"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(torch|numpy|transformers)\b", result.stderr)
    assert "68,976,648,192 parameters" in result.stdout and "Predictions, not measurements" in result.stdout
    assert [path.name for path in workspace.iterdir()] == ["text.txt"]


def test_the_model_is_counted_as_by_hand(capsys):
    found = report(capsys, *LARGE, "cluster.gpus=64")
    assert found["parameters_by_component"] == {
        "attention": 80 * 8192 * (2 * 8192 + 2 * 1024),
        "ffn": 80 * 3 * 8192 * 28672,
        "embeddings": 2 * 32000 * 8192,
        "norms": 161 * 8192,
    }
    assert found["kv_cache_bytes_per_token"] == 80 * 2 * 1024 * 2
    assert found["flops_per_token"] == 6 * (found["parameters"] - 161 * 8192 - 32000 * 8192) + 6 * 80 * 8192 * 4096


def test_the_trainer_takes_each_layout_as_it_is_planned(capsys):
    layouts = report(capsys, *LARGE, "cluster.gpus=64")["layouts"]
    assert [each["tokens_per_s"] for each in layouts] == sorted(
        (each["tokens_per_s"] for each in layouts), reverse=True
    )
    for each in layouts[::6]:
        job = job_for(H100, 64, *LARGE, *each["overrides"])
        assert all(
            getattr(job.layout, key) == each[key] for key in ("tp", "pp", "cp", "dp", "zero", "micro_batch_size")
        )
        assert f"split={each['split']}".replace(" ", "") in describe(job.work, job.layout) or each["pp"] == 1
        assert each["memory_bytes"] == pytest.approx(sum(each["memory"].values()), abs=4)
        assert each["memory_bytes"] <= USABLE_MEMORY * 85e9 and each["tp"] <= 8
        assert each["tokens_per_s"] == pytest.approx(1024 * 4096 / sum(each["step_seconds"].values()))


@pytest.mark.parametrize("seed", range(6))
def test_the_search_skips_nothing_better(seed):
    rng = random.Random(seed)
    gpus, rows = rng.choice([4, 8]), rng.choice([8, 16, 24])
    settings = f"model={rng.choice(['llama3_1b', 'llama2_7b'])}", "data.seq_len=4096", f"train.batch_size={rows}"
    planner = planner_of(*settings, "cluster.gpu=h100", f"cluster.gpu.memory={rng.choice([32e9, 48e9, 80e9])}")
    speeds, schedules = [], ("1f1b", "interleaved", "zero_bubble", "gpipe")
    for grid, schedule, zero, mode, size in product(
        planner.grids(gpus), schedules, (1, 2, 3), RECOMPUTE_MODES, divisors(rows)
    ):
        layout = replace(grid, schedule=schedule, zero=zero, recompute=mode, micro_batch_size=size)
        try:
            check_layout(layout, planner.work, 8)
        except UserError:
            continue
        prediction = planner.predict(layout)
        speeds += [prediction.tokens_per_s] * (prediction.memory.total <= USABLE_MEMORY * planner.device.memory)
    assert planner.ranked(gpus)[0].tokens_per_s == pytest.approx(max(speeds), rel=0.01)


@pytest.mark.parametrize("schedule, recompute", list(product(("1f1b", "interleaved", "zero_bubble"), RECOMPUTE_MODES)))
def test_the_estimate_is_that_of_the_fullest_rank(schedule, recompute):
    work = planner_of(*LARGE).work
    for pp in (2, 4, 16, 32):
        layout = Layout(tp=2, pp=pp, dp=2, schedule=schedule, recompute=recompute)
        assert estimate_memory(work, layout).total == max(rank_memory(work, layout, rank).total for rank in range(pp))


def test_a_pipeline_of_equal_stages_has_the_textbook_bubble():
    settings = "model=llama2_7b", "model.vocab_size=64", "data.seq_len=4096", "train.batch_size=64", "cluster.gpu=h100"
    times = {
        schedule: planner_of(*settings, "optim=adamw").predict(Layout(pp=4, schedule=schedule, micro_batch_size=8)).time
        for schedule in ("1f1b", "interleaved", "zero_bubble")
    }
    shares = {schedule: time.bubble / time.compute for schedule, time in times.items()}
    assert shares["1f1b"] == pytest.approx(3 / 8, rel=0.05)
    assert shares["interleaved"] == pytest.approx(3 / 16, rel=0.05)
    assert 1 / 8 < shares["zero_bubble"] < shares["1f1b"] * 0.6


def test_when_nothing_fits_the_smallest_cluster_is_named(capsys):
    fewest = report(capsys, *LARGE, "cluster.gpus=8")["smallest_cluster"]
    assert f"cluster.gpus={fewest}." in printed_by(plan, capsys, *LARGE, "cluster.gpus=8")
    sizes = [*range(1, 8), *range(8, fewest + 1, 8)]
    assert [size for size in sizes if planner_of(*LARGE).ranked(size)] == [fewest]


@pytest.mark.parametrize(
    "overrides, message",
    [
        ("parallel.tp=3 cluster.gpus=8", r"cannot be arranged with parallel\.tp=3"),
        ("parallel.tp=16 cluster.gpus=64", r"would reach across machines"),
        ("cluster.gpus=1001", r"nearest smaller cluster that has one is cluster\.gpus=992\."),
        ("parallel.split=[40,39]", r"share out the model's 80 blocks\. [^.]*\.\n$"),
        ("parallel.engine=deepspeed", r"cannot run Muon"),
        ("cluster.gpu.memory=1e8", r"Nor does one fit on a cluster of any size"),
    ],
)
def test_it_says_why_there_is_no_layout(capsys, overrides, message):
    assert re.search(message, printed_by(plan, capsys, *LARGE, *overrides.split()))


@pytest.mark.parametrize(
    "overrides, message",
    [
        ("cluster.gpu=b200", "Choose from: a100, h100, h200, local"),
        ("cluster.gpu=a100 train.precision=fp8", r"needs cluster\.gpu\.fp8_flops, which A100 lacks"),
        ("cluster.gpu=h100 cluster.gpu.memory=80", "is in bytes"),
        ("parallel.engine=deepspeed parallel.offload=true", "does not model"),
        ("cluster.gpu=h100 cluster.gpus=0", "out of range"),
        ("cluster.gpu=h100 model=gpt2 data.seq_len=4096", r"model\.max_positions=1024"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(SystemExit, match=message):
        in_process(plan.run, *overrides.split())


def test_what_is_stated_stays(capsys):
    layouts = report(capsys, *LARGE, "cluster.gpus=128", "parallel.pp=1", "parallel.recompute=full")["layouts"]
    assert {(each["pp"], each["recompute"]) for each in layouts} == {(1, "full")} and len(layouts) > 3


def test_hybrid_stays_hybrid(capsys):
    settings = "model=llama3_8b", "cluster.gpu=h100", "cluster.gpus=64", "data.seq_len=8192", "train.batch_size=512"
    top = report(capsys, *settings, "parallel.hybrid=true", "parallel.tp=1", "parallel.pp=1", "parallel.cp=1")[
        "layouts"
    ][0]
    assert top["zero_ranks"] == 8 and "parallel.hybrid=true" in top["overrides"]


def test_one_large_pass_may_fit_where_two_small_ones_do_not(capsys):
    settings = "model=llama2_13b", "cluster.gpu=h100", "data.seq_len=2048", "train.batch_size=16", "parallel.dp=8"
    assert [each["micro_batch_size"] for each in report(capsys, *settings, "parallel.zero=1")["layouts"]] == [2]


def test_a_slow_first_stage_still_waits_for_the_others():
    planner = planner_of(
        "model=llama2_7b", "model.vocab_size=64", "cluster.gpu=h100", "optim=adamw", "data.seq_len=4096"
    )
    time = planner.predict(Layout(pp=4, split=(20, 4, 4, 4), schedule="gpipe", micro_batch_size=8)).time
    assert time.bubble / time.compute == pytest.approx(12 / 40, rel=0.1)


def test_users_add_their_own_hardware(workspace, capsys):
    Path("mine/cluster.gpu").mkdir(parents=True)
    Path("mine/cluster.gpu/pairs.yaml").write_text("defaults: [h100]\nname: Pair\nper_machine: 2\n")
    arguments = "--config-dir", "mine", "plan.json=true", "model=llama3_1b", "cluster.gpu=pairs", "cluster.gpus=8"
    in_process(plan.run, *arguments)
    assert {each["tp"] for each in json.loads(capsys.readouterr().out)["layouts"]} == {1, 2}


def test_a_pretrained_model_needs_only_its_config(workspace, capsys, saved_model):
    Path("bare").mkdir()
    Path("bare/config.json").write_bytes((saved_model("qwen3") / "config.json").read_bytes())
    found = report(capsys, "model.pretrained=bare", "cluster.gpu=h100", "data.seq_len=64")
    assert found["parameters_by_component"]["embeddings"] == 2 * 403 * 64 and found["layouts"]


@pytest.mark.parametrize(
    "overrides",
    [
        "model=llama3_8b model.layers=8 parallel.dp=8 parallel.zero=3",
        "model=llama3_1b parallel.tp=2 parallel.pp=2 parallel.schedule=zero_bubble",
        "model=llama3_8b parallel.tp=8 parallel.recompute=selective data.seq_len=8192",
    ],
)
def test_a_dry_run_needs_the_memory_that_was_predicted(overrides):
    settings = (
        "cluster.gpu=h100",
        "data.seq_len=4096",
        "train.batch_size=16",
        "train.micro_batch_size=1",
        "parallel.cp=1",
    )
    result = shardline("plan", *settings, *overrides.split(), "plan.dry_run=true", "plan.json=true")
    found = json.loads(result.stdout)
    assert len(found["dry_run"]) == found["layouts"][0]["pp"] and result.stderr == ""
    assert max(rank["peak_bytes"] for rank in found["dry_run"]) == pytest.approx(
        found["layouts"][0]["memory_bytes"], rel=0.1
    )


def test_a_dry_run_with_real_tensors_takes_time(workspace, capsys, device_type):
    settings = *SMALL, f"train.device={device_type}", "cluster.gpus=8", "parallel.pp=2"
    found = report(capsys, *settings, "plan.dry_run=true", "plan.real_tensors=true")
    assert [rank["seconds"] > 0 < rank["peak_bytes"] for rank in found["dry_run"]] == [True, True]


def test_auto_trains_on_the_top_layout_under_either_launcher(workspace, capsys, ranks):
    settings = *SMALL, "data.path=text.txt", "cluster.gpus=2"
    top = report(capsys, *settings)["layouts"][0]
    train_here("run.dir=alone")
    output = shardline("train", *settings, "parallel=auto", "run.dir=ours").stdout
    assert all(f"{key}={top[key]} " in output for key in ("tp", "pp", "dp", "zero", "micro_batch_size"))
    train_on(ranks, 2, "parallel=auto", "parallel.dp=1", "parallel.tp=1", "run.dir=theirs")
    assert "auto: false" in Path("theirs/config.yaml").read_text()
    for run_dir in ("ours", "theirs"):
        assert column(run_dir, "loss") == pytest.approx(column("alone", "loss"), abs=1e-4, rel=0)
