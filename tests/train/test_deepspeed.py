"""DeepSpeed through the command: its config file, and runs that change engine."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from shardline.model.batch import Batch
from shardline.model.errors import UserError
from shardline.parallel.layout import Layout
from shardline.parallel.mesh import Mesh
from shardline.parallel.parallelize import parallelize
from shardline.parallel.workload import Workload
from shardline.train.deepspeed_config import SIZES

from ..commands import column, train_here, train_on
from ..launch.test_verify import verify_here
from ..samples import LLAMA
from .test_job import H100, job_for

ENGINE = "parallel.engine=deepspeed", "optim=adamw", "parallel.deepspeed_config=ds_config.json"
# As the documentation of transformers has it.
TYPICAL = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": "auto", "warmup_num_steps": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none", "pin_memory": True},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": 5e5,
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": 100,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 1.0,
    "steps_per_print": 2000,
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": 2,
    "wall_clock_breakdown": False,
}
USABLE = {key: value for key, value in TYPICAL.items() if key != "scheduler"}


def job_with(content, *overrides):
    Path("ds_config.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return job_for(H100, 2, *ENGINE, *overrides)


def test_a_run_moves_between_the_engines_and_their_stages(workspace, ranks):
    common = "optim=adamw", "train.steps=12", "model.tie_embeddings=true", "model.bias=true", "eval.every=4"
    common += "eval.sample=true", "generate.max_new_tokens=4", "generate.temperature=0"
    Path("ds_config.json").write_text(json.dumps(USABLE))
    train_here(*common, "run.dir=whole")
    legs = [
        (2, "parallel.engine=deepspeed"),
        (2, "parallel.pp=2"),
        (4, f"{' '.join(ENGINE)} parallel.tp=2"),
        (4, "parallel.engine=deepspeed parallel.zero=2 parallel.cp=2"),
        (2, "parallel.engine=deepspeed parallel.zero=1 parallel.offload=true"),
        (2, "parallel.zero=3"),
    ]
    for leg, (count, layout) in enumerate(legs, 1):
        train_on(ranks, count, *common, *layout.split(), "run.dir=parts", f"train.stop_at={2 * leg}")
    for key in ("step", "lr", "tokens", "sample"):
        assert column("parts", key) == column("whole", key)
    for key in ("loss", "grad_norm", "val_loss"):
        parts, whole = (list(filter(None, column(run_dir, key))) for run_dir in ("parts", "whole"))
        assert parts == pytest.approx(whole, abs=1e-4, rel=0)


@pytest.mark.parametrize("zero", [1, 3])
def test_a_diverging_run_ends_as_on_the_other_engine(workspace, ranks, zero):
    settings = "parallel.engine=deepspeed", f"parallel.zero={zero}", "optim=adamw", "optim.lr=1e30", "train.steps=20"
    assert all("not finite for 5 steps" in each for each in train_on(ranks, 2, *settings, succeed=False))


def _most_blocks_gathered(device):
    spec = replace(LLAMA, layers=24, ffn_dim=2000)  # DeepSpeed keeps small weights whole
    layout = Layout(dp=2, zero=3, engine="deepspeed", unit_entries=0)
    work = Workload(spec, 8, 4, "fp32", device.type, compile=False)
    model = parallelize(work, layout, Mesh(layout, device))
    blocks, counts = list(model.pipeline.stages[0].blocks.values()), []
    weights = [block.ffn.up.weight for block in blocks]

    def count(*_):
        counts.append(sum(weight.ds_status.name != "NOT_AVAILABLE" for weight in weights))

    for block in blocks:
        block.register_forward_pre_hook(count)
    tokens = torch.zeros(1, 8, dtype=torch.long, device=device)
    for _ in range(2):  # it prefetches once it has seen a pass
        model.pipeline.forward_backward([Batch.of(tokens, tokens)] * 2)
        model.end_step()
    return max(counts)


def test_stage_3_gathers_only_a_few_blocks_at_a_time(run_on):
    assert max(run_on(2, _most_blocks_gathered)) <= 4


def test_the_file_fills_in_the_layout_and_tunes_the_engine(workspace):
    job = job_with(USABLE | {"bf16": {"enabled": False}})
    assert (job.layout.zero, job.layout.offload, job.layout.micro_batch_size) == (3, True, 2)
    assert job.config.train.precision == "fp32"
    assert job.tuning["zero_optimization.reduce_bucket_size"] == 5e5
    assert "zero_optimization.stage3_prefetch_bucket_size" not in job.tuning


def test_the_number_of_passes_gives_the_micro_batch(workspace):
    assert job_with({"gradient_accumulation_steps": 4, "train_batch_size": 16}).layout.micro_batch_size == 2


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("on", [False, True])
def test_no_key_that_is_let_through_changes_a_gradient(workspace, ranks, stage, on):
    switches = (
        "allgather_partitions",
        "contiguous_gradients",
        "overlap_comm",
        "reduce_scatter",
        "round_robin_gradients",
    )
    zero = dict.fromkeys(switches, on) | {key.partition(".")[2]: 4000 for key in SIZES} | {"stage": stage}
    Path("ds_config.json").write_text(json.dumps({"zero_optimization": zero}))
    train_on(ranks, 2, *ENGINE, "train.micro_batch_size=2", "verify.steps=2", command=verify_here)


def test_every_conflict_is_named_at_once(workspace):
    content = TYPICAL | {"train_batch_size": 64, "gradient_clipping": 0.5, "fp16": {"enabled": True}, "typo": 1}
    content |= {"optimizer": {"type": "Lion", "params": {"lr": 0.5}}, "gradient_accumulation_steps": 3}
    with pytest.raises(UserError) as refusal:
        job_with(content, "parallel.zero=2", "parallel.offload=false")
    lines = str(refusal.value).splitlines()[1:]
    assert {line.split('"')[1] for line in lines} == {
        *("train_batch_size", "gradient_clipping", "gradient_accumulation_steps", "fp16.enabled", "typo"),
        *("optimizer.type", "optimizer.params.lr", "scheduler.type"),
        *("zero_optimization.stage", "zero_optimization.offload_optimizer.device"),
    }
    assert '"train_batch_size": 64 conflicts with train.batch_size=16' in str(refusal.value)


@pytest.mark.parametrize(
    "content, message",
    [
        (b'{\n"a": 1,\n}', r"not a DeepSpeed config in JSON: .*trailing comma.*line 2"),
        (b'{"a": 1, "a": 2}', r'"a" is given twice'),
        (b"[]", "one JSON object"),
        (b" " * 2**21, "over 1,048,576 bytes"),
        ({"zero_optimization": {"stage": 0}}, "no replicated mode"),
        ({"zero_optimization": {"stage": "2"}}, r"stage\": \"2\" conflicts with parallel\.zero=1"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, r'"nvme" is not supported'),
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, r"offload_param.device.* is not supported"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, "must be a whole number"),
        ({"zero_optimization": {"overlap_comm": 2}}, "must be true or false"),
        ({"train_micro_batch_size_per_gpu": 3}, r"Choose train\.micro_batch_size from"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused(workspace, content, message):
    with pytest.raises(UserError, match=message):
        job_with(content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(workspace, encoding):
    assert job_with(json.dumps(USABLE, indent=2).replace("\n", "\r\n").encode(encoding)) == job_with(USABLE)
