"""What only a GPU can show. The equivalence tests run on GPUs too."""

import json
import warnings
from dataclasses import replace

import pytest
import torch

from shardline.launch import eval as eval_command
from shardline.launch import generate
from shardline.parallel.layout import Layout

from ..commands import column, printed_by, train_here
from ..parallel.harness import Case, build_engine, microbatches
from ..parallel.test_equivalence import MQA, assert_matches, assert_stays_near, layout
from ..samples import BERT, ORIGINAL, T5, TIED

pytestmark = pytest.mark.gpu

# The equivalence tests try these on several ranks, which a single GPU skips.
ON_ONE_GPU = {
    "sliding-window": Case(MQA, layout(), compile=True),
    "recompute-selective": Case(TIED, layout(recompute="selective"), compile=True, optimizer="muon"),
    "t5": Case(replace(T5, activation="geglu"), layout(), compile=True),
    "original": Case(replace(ORIGINAL, activation="gelu"), layout(), compile=True),  # ReLU's gradient jumps
    "bert-whole-rows": Case(BERT, layout(), compile=True, documents=False),
    "deepspeed-zero2": Case(TIED, layout(engine="deepspeed", zero=2)),
    "deepspeed-zero3": Case(TIED, layout(engine="deepspeed", zero=3), compile=True),
    "deepspeed-offload": Case(TIED, layout(engine="deepspeed", zero=2, offload=True)),
}


@pytest.mark.parametrize("device_type", ["cuda"])
@pytest.mark.parametrize("precision, check", [("fp32", assert_matches), ("bf16", assert_stays_near)])
@pytest.mark.parametrize("case", ON_ONE_GPU.values(), ids=ON_ONE_GPU)
def test_one_gpu_matches_the_plain_model(run_on, case, precision, check):
    check(run_on, replace(case, precision=precision))


def count_synchronisations(device, case):
    engine = build_engine(device, case)
    engine.step(microbatches(engine, case, 0), 1e-3, 0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        engine.step(microbatches(engine, case, 1), 1e-3, 1)
        torch.cuda.set_sync_debug_mode("default")
    return [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_waits_for_the_device_once(ranks, optimizer):
    case = Case(TIED, Layout(micro_batch_size=2), precision="bf16", compile=True, optimizer=optimizer)
    [places] = ranks.run(1, "cuda", count_synchronisations, case)
    assert len(places) == 1, places


def test_a_run_resumes_evaluates_and_generates_as_on_the_cpu(workspace, capsys):
    train_here("run.dir=cpu", "model.sliding_window=9")
    for stop in (3, 6):
        train_here("run.dir=gpu", "model.sliding_window=9", "train.device=cuda", f"train.stop_at={stop}")
    assert column("gpu", "loss") == pytest.approx(column("cpu", "loss"), abs=1e-4, rel=0)

    on_gpu = ["run.dir=gpu", "train.device=cuda", "train.precision=fp32"]
    greedy = ["generate.prompt=The", "generate.temperature=0", "generate.max_new_tokens=20"]
    assert printed_by(generate, capsys, *on_gpu, *greedy) == printed_by(generate, capsys, "run.dir=gpu", *greedy)
    ours, on_cpu = (printed_by(eval_command, capsys, *each).splitlines()[-1] for each in (on_gpu, ["run.dir=gpu"]))
    assert json.loads(ours) == pytest.approx(json.loads(on_cpu), rel=1e-4)
