"""From a config to a job: everything checked, and everything that was left open chosen."""

import os
import shutil
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import torch

from ..conf.schema import Config
from ..model.errors import UserError, listing
from ..model.spec import ModelSpec, divisors
from ..parallel.layout import RECOMPUTE_MODES, Layout, check_degrees, check_micro_batch, micro_batch_sizes
from ..parallel.memory import estimate_memory
from .folder import default_run_dir
from .hardware import Hardware
from .optim.schedule import default_learning_rate

# Past this many tokens in a microbatch, matmuls gain nothing more and memory only grows.
MICROBATCH_TOKENS = {"cpu": 1024, "cuda": 65536}
USABLE_MEMORY = 0.85  # the rest goes to fragmentation and to the libraries' own buffers
# Set by `shardline train`. Ranks that meet through a file need no TCP store, which would listen on every interface.
STORE_VARIABLE = "SHARDLINE_STORE_FILE"


@dataclass(frozen=True)
class Job:
    config: Config  # with no choice left open
    layout: Layout

    @property
    def dir(self) -> Path:
        assert self.config.run.dir
        return Path(self.config.run.dir)

    @property
    def last_step(self) -> int:
        train = self.config.train
        return min(train.steps, train.stop_at or train.steps)


def checked_layout(config: Config, ranks: int) -> Layout:
    """The checked layout on `ranks` ranks, as far as that needs neither the data nor a device."""
    parallel, train = config.parallel, config.train
    replica = parallel.tp * parallel.pp
    layout = Layout(parallel.tp, parallel.pp, parallel.dp or max(ranks // replica, 1), schedule=parallel.schedule)
    check_degrees(layout, config.model, config.data.seq_len, train.batch_size)
    if layout.ranks != ranks:
        raise UserError(
            f"{describe_degrees(layout)} needs {layout.ranks} ranks, but there are {ranks}. Start {layout.ranks}, "
            f"or leave parallel.dp unset and make tp x pp one of: {listing(divisors(ranks))}."
        )
    if train.micro_batch_size:
        check_micro_batch(replace(layout, micro_batch_size=train.micro_batch_size), train.batch_size)
    if config.data.seq_len > (config.model.max_positions or config.data.seq_len):
        raise UserError(
            f"data.seq_len={config.data.seq_len} is longer than model.max_positions={config.model.max_positions}. "
            "Shorten the one or raise the other."
        )
    return layout


def describe_degrees(layout: Layout) -> str:
    return f"parallel.tp={layout.tp} x parallel.pp={layout.pp} x parallel.dp={layout.dp}"


def check_gpus(layout: Layout, local_ranks: int) -> None:
    gpus = torch.cuda.device_count()
    if local_ranks > gpus:
        raise UserError(
            f"{describe_degrees(layout)} puts {local_ranks} ranks on this machine, which has {gpus} GPU(s). "
            f"Choose degrees whose product is one of: {listing(range(1, gpus + 1))}; or set train.device=cpu."
        )


def check_cpu_compiler() -> None:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if not shutil.which(compiler):
        raise UserError(f"Compiling for the CPU needs {compiler}. Install it, or set train.compile=false.")


def make_job(config: Config, layout: Layout, hardware: Hardware, tokenizer_size: int) -> Job:
    model = _fit_vocabulary(config.model, tokenizer_size)
    precision = config.train.precision
    if precision == "auto":
        precision = "bf16" if hardware.fast_bf16 else "fp32"
    if precision == "fp8":
        _check_fp8(model, layout, config.data.seq_len, hardware)
    layout = _fastest_that_fits(config, model, layout, hardware, itemsize=4 if precision == "fp32" else 2)
    optim = config.optim
    resolved = replace(
        config,
        model=model,
        parallel=replace(config.parallel, dp=layout.dp, zero=layout.zero, recompute=layout.recompute),
        train=replace(
            config.train, precision=precision, device=hardware.device_type, micro_batch_size=layout.micro_batch_size
        ),
        optim=replace(
            optim,
            lr=default_learning_rate(optim.name, model.dim) if optim.lr is None else optim.lr,
            warmup_steps=min(config.train.steps // 20, 2000) if optim.warmup_steps is None else optim.warmup_steps,
        ),
        run=replace(config.run, dir=str(Path(config.run.dir or default_run_dir(config)).expanduser())),
    )
    return Job(resolved, layout)


def _fit_vocabulary(model: ModelSpec, tokenizer_size: int) -> ModelSpec:
    if 0 < model.vocab_size < tokenizer_size:
        raise UserError(
            f"data.tokenizer has {tokenizer_size} tokens, but model.vocab_size={model.vocab_size}. "
            f"Set model.vocab_size={tokenizer_size}, or choose the model's own tokenizer."
        )
    return replace(model, vocab_size=model.vocab_size or tokenizer_size)


def _check_fp8(model: ModelSpec, layout: Layout, seq_len: int, hardware: Hardware) -> None:
    if not hardware.has_fp8:
        raise UserError("train.precision=fp8 needs a GPU of compute capability 8.9 or higher. Choose bf16 or fp32.")
    if not find_spec("torchao"):
        raise UserError("train.precision=fp8 needs torchao. Install shardline with its `fp8` extra, or choose bf16.")
    sizes = {"model.dim": model.dim, "model.head_dim": model.head_dim, "data.seq_len": seq_len}
    for name, size in (sizes | {"model.ffn_dim / parallel.tp": model.ffn_dim / layout.tp}).items():
        if size % 16:
            raise UserError(f"train.precision=fp8 needs {name} to be a multiple of 16, not {size:g}. Or choose bf16.")


def _fastest_that_fits(config: Config, model: ModelSpec, layout: Layout, hardware: Hardware, itemsize: int) -> Layout:
    """Choose what the user left open of recomputation, zero and micro-batch. Failing all, the leanest."""
    seq_len, batch_size = config.data.seq_len, config.train.batch_size
    valid = micro_batch_sizes(layout, batch_size)
    most_rows = MICROBATCH_TOKENS[hardware.device_type] * layout.tp // seq_len
    if layout.pp > 1:
        # The pipeline idles for pp - 1 microbatches of every step.
        most_rows = min(most_rows, batch_size // (layout.dp * 8 * (layout.pp - 1)))
    sizes = [size for size in reversed(valid) if size <= most_rows] or valid[:1]

    candidates = [
        replace(layout, recompute=recompute, zero=zero, micro_batch_size=size)
        for recompute, zero, size in product(
            RECOMPUTE_MODES if config.parallel.recompute is None else [config.parallel.recompute],
            ((1, 2, 3) if layout.dp > 1 else (1,)) if config.parallel.zero is None else [config.parallel.zero],
            sizes if config.train.micro_batch_size is None else [config.train.micro_batch_size],
        )
    ]
    budget = USABLE_MEMORY * hardware.memory_per_rank
    fitting = (each for each in candidates if estimate_memory(model, each, seq_len, batch_size, itemsize) <= budget)
    return next(fitting, candidates[-1])
