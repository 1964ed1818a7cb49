"""The user's own ds_config.json.

It may tune DeepSpeed, and fill in what the layout leaves open. What decides the result comes from the settings alone,
so a key that says otherwise is refused, and so is one that we do not know to be harmless.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..conf.convert import flatten
from ..conf.schema import AUTO, Config
from ..model.errors import UserError
from ..parallel.layout import Layout

MAX_BYTES = 2**20
ZERO = "zero_optimization."
STAGE, OFFLOAD, MICRO_BATCH = f"{ZERO}stage", f"{ZERO}offload_optimizer.device", "train_micro_batch_size_per_gpu"
_SWITCHES = """allgather_partitions contiguous_gradients offload_optimizer.pin_memory offload_param.pin_memory
    overlap_comm reduce_scatter"""
_SIZES = """allgather_bucket_size reduce_bucket_size sub_group_size stage3_max_live_parameters stage3_max_reuse_distance
    stage3_param_persistence_threshold stage3_prefetch_bucket_size"""
SWITCHES = {"wall_clock_breakdown", *(ZERO + key for key in _SWITCHES.split())}
SIZES = {ZERO + key for key in _SIZES.split()}
TUNING = SWITCHES | SIZES
# These steer only DeepSpeed's own logging, checks and checkpoints, which are not used.
IDLE = {
    "steps_per_print",
    f"{ZERO}round_robin_gradients",  # and this only its speed, but it would reorder the gradients that we read
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "optimizer.params.torch_adam",
    f"{ZERO}stage3_gather_16bit_weights_on_model_save",
}
INSTEAD = {
    "scheduler": "Remove it, and set optim.schedule and optim.warmup_steps.",
    "fp16": "Remove it, and set train.precision=bf16.",
    "activation_checkpointing": "Remove it, and set parallel.recompute.",
    "bfloat16": 'Rename it to "bf16".',
    "wandb": "Remove it, and set wandb.project.",
    "tensor_parallel": "Remove it, and set parallel.tp.",
}


class DeepSpeedConfig:
    """Without a `path` it is empty. "auto", as transformers writes it, is the same as no value."""

    def __init__(self, path: str | None) -> None:
        self.label = f"parallel.deepspeed_config={path}"
        given = dict(flatten(self._read(Path(path).expanduser()))) if path is not None else {}
        switches = (key for key, value in given.items() if key.endswith(".enabled") and value in (False, AUTO))
        off = tuple(key.removesuffix("enabled") for key in switches)
        self.bf16 = given.pop("bf16.enabled", AUTO)
        self.keys = {key: value for key, value in given.items() if value != AUTO and not key.startswith(off)}
        if self.bf16 != AUTO:
            self.keys["bf16.enabled"] = self.bf16

    def _read(self, file: Path) -> dict[str, Any]:
        try:
            if file.stat().st_size > MAX_BYTES:
                raise ValueError(f"it has over {MAX_BYTES:,} bytes")
            content = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
        except OSError as error:
            raise UserError(f"Cannot read {self.label}: {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.label} is not a DeepSpeed config in JSON: {error}.") from error
        if not isinstance(content, dict):
            raise UserError(f"{self.label} must hold one JSON object.")
        return content

    def filling_in(self, config: Config, dp: int | None) -> Config:
        parallel, train = config.parallel, config.train
        stage, size, offload = map(self.keys.get, (STAGE, MICRO_BATCH, OFFLOAD))
        passes = self.keys.get("gradient_accumulation_steps")
        if size is None and dp and type(passes) is int and passes > 0 and train.batch_size % (dp * passes) == 0:
            size = train.batch_size // (dp * passes)
        if parallel.zero is None and type(stage) is int and 0 <= stage <= 3:
            parallel = replace(parallel, zero=stage)
        if parallel.offload is None:
            parallel = replace(parallel, offload=offload == "cpu")
        if train.micro_batch_size is None and type(size) is int and size > 0:
            train = replace(train, micro_batch_size=size)
        if train.precision == AUTO and self.bf16 != AUTO:
            train = replace(train, precision="bf16" if self.bf16 else "fp32")
        return replace(config, parallel=parallel, train=train)

    def tuning(self, config: Config, layout: Layout) -> dict[str, Any]:
        """The keys to pass on, once all the others are found to agree with a resolved `config`."""
        fixed, faults = _fixed_by(config, layout), []
        for key, value in self.keys.items():
            shown = f"{json.dumps(key)}: {json.dumps(value)}"
            if key == OFFLOAD and value not in ("cpu", "none"):
                faults.append(f'{shown} is not supported. Choose "cpu" or "none".')
            elif key in fixed:
                setting, ours = fixed[key]
                if (value.lower() if isinstance(value, str) else value) not in ours:
                    faults.append(f'{shown} conflicts with {setting}. Make them agree, or make the key "auto".')
            elif key not in TUNING | IDLE and value not in (False, None, "none"):
                faults.append(f"{shown} is not supported. {INSTEAD.get(key.partition('.')[0], 'Remove it.')}")
            elif key in SWITCHES and type(value) is not bool:
                faults.append(f"{shown} must be true or false.")
            elif key in SIZES and not _is_size(value):
                faults.append(f"{shown} must be a whole number.")
        if faults:
            raise UserError(f"In {self.label}:" + "".join(f"\n  {fault}" for fault in faults))
        return {key: value for key, value in self.keys.items() if key in TUNING}


def _fixed_by(config: Config, layout: Layout) -> dict[str, tuple[str, list[Any]]]:
    """For each key, the setting that fixes it, and the values that agree."""
    train, optim, passes = config.train, config.optim, layout.microbatches(config.train.batch_size)
    return {
        "train_batch_size": (f"train.batch_size={train.batch_size}", [train.batch_size]),
        MICRO_BATCH: (f"train.micro_batch_size={layout.micro_batch_size}", [layout.micro_batch_size]),
        "gradient_accumulation_steps": (
            f"the {passes} that train.batch_size, train.micro_batch_size and parallel.dp make",
            [passes],
        ),
        "gradient_clipping": (f"optim.clip_norm={optim.clip_norm}", [optim.clip_norm or 0]),
        "bf16.enabled": (f"train.precision={train.precision}", [train.precision != "fp32"]),
        "data_types.grad_accum_dtype": ("shardline's fp32 gradients", ["fp32"]),
        "communication_data_type": ("shardline's fp32 gradients", ["fp32"]),
        "optimizer.type": ("optim=adamw", ["adamw", "adam"]),  # DeepSpeed's Adam is AdamW unless told otherwise
        "optimizer.params.adam_w_mode": ("optim=adamw", [True]),
        "optimizer.params.lr": (f"optim.lr={optim.lr}", [optim.lr]),
        "optimizer.params.eps": (f"optim.eps={optim.eps}", [optim.eps]),
        "optimizer.params.weight_decay": (f"optim.weight_decay={optim.weight_decay}", [optim.weight_decay]),
        "optimizer.params.betas": (
            f"optim.beta1={optim.beta1} optim.beta2={optim.beta2}",
            [[optim.beta1, optim.beta2]],
        ),
        STAGE: (f"parallel.zero={layout.zero}", [layout.zero]),
        OFFLOAD: (f"parallel.offload={str(layout.offload).lower()}", ["cpu" if layout.offload else "none"]),
    }


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**63 and value % 1 == 0


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for key, value in pairs:
        if key in seen:
            raise ValueError(f"{json.dumps(key)} is given twice")
        seen[key] = value
    return seen
