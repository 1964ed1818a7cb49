"""Every setting, with its type and default. docs/configuration.md says what each one means.

None means that the run chooses: see train/job.py.
"""

from dataclasses import dataclass

from ..model.errors import require_choice, require_range
from ..model.spec import ModelSpec
from ..parallel.layout import RECOMPUTE_MODES, STAGES_PER_RANK


@dataclass
class DataConfig:
    path: str | None = None
    val_path: str | None = None
    tokenizer: str = "bytes"
    seq_len: int = 256
    mask_documents: bool = True
    cache_dir: str = "~/.cache/shardline"

    def __post_init__(self) -> None:
        require_range("data", self, "seq_len", 1)


@dataclass
class ParallelConfig:
    tp: int = 1
    pp: int = 1
    dp: int | None = None
    zero: int | None = None
    schedule: str = "1f1b"
    recompute: str | None = None

    def __post_init__(self) -> None:
        require_range("parallel", self, "tp pp dp", 1)
        require_range("parallel", self, "zero", 0, below=4)
        require_choice("parallel.schedule", self.schedule, STAGES_PER_RANK)
        if self.recompute is not None:
            require_choice("parallel.recompute", self.recompute, RECOMPUTE_MODES)


@dataclass
class TrainConfig:
    steps: int = 200
    batch_size: int = 16
    micro_batch_size: int | None = None
    precision: str = "auto"
    compile: bool = True
    device: str = "auto"
    seed: int = 0
    init_from: str | None = None
    stop_at: int | None = None

    def __post_init__(self) -> None:
        require_range("train", self, "steps batch_size micro_batch_size stop_at", 1)
        require_range("train", self, "seed", 0, below=2**63)
        require_choice("train.precision", self.precision, ("auto", "fp32", "bf16", "fp8"))
        require_choice("train.device", self.device, ("auto", "cpu", "cuda"))


@dataclass
class OptimConfig:
    name: str = "muon"
    lr: float | None = None
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    momentum: float = 0.95
    clip_norm: float | None = 1.0
    schedule: str = "cosine"
    warmup_steps: int | None = None
    decay_fraction: float = 0.2
    final_lr_fraction: float = 0.1

    def __post_init__(self) -> None:
        require_choice("optim.name", self.name, ("adamw", "muon"))
        require_choice("optim.schedule", self.schedule, ("cosine", "wsd"))
        require_range("optim", self, "lr weight_decay warmup_steps decay_fraction final_lr_fraction", 0)
        require_range("optim", self, "eps clip_norm", 1e-30)
        require_range("optim", self, "beta1 beta2 momentum", 0, below=1)


@dataclass
class RunConfig:
    dir: str | None = None
    profile_step: int | None = None

    def __post_init__(self) -> None:
        require_range("run", self, "profile_step", 1)


@dataclass
class CheckpointConfig:
    enabled: bool = True
    every: int = 500
    keep: int = 2
    step: int | None = None

    def __post_init__(self) -> None:
        require_range("checkpoint", self, "every keep step", 1)


@dataclass
class EvalConfig:
    every: int = 100
    max_rows: int = 256

    def __post_init__(self) -> None:
        require_range("eval", self, "every max_rows", 1)


@dataclass
class WandbConfig:
    project: str | None = None
    entity: str | None = None
    name: str | None = None


@dataclass
class GenerateConfig:
    prompt: str = ""
    max_new_tokens: int = 256
    temperature: float = 0.8
    seed: int = 0

    def __post_init__(self) -> None:
        require_range("generate", self, "max_new_tokens temperature", 0)
        require_range("generate", self, "seed", 0, below=2**63)


@dataclass
class Config:
    model: ModelSpec
    data: DataConfig
    parallel: ParallelConfig
    train: TrainConfig
    optim: OptimConfig
    run: RunConfig
    checkpoint: CheckpointConfig
    eval: EvalConfig
    wandb: WandbConfig
    generate: GenerateConfig
