"""Cuts a job down to a few steps in fp32, small enough that one rank can also run the whole of it."""

from collections.abc import Iterator
from dataclasses import replace

from ..model.errors import UserError
from ..model.spec import ModelSpec
from ..parallel.layout import Layout
from ..parallel.memory import USABLE_MEMORY, estimate_memory
from ..parallel.stages import blocks_per_stage
from .hardware import Hardware
from .job import Job
from .planning import workload_of

MOST_ROWS = 2  # of a microbatch: more would show nothing new
HIGHEST_RATE = 1e-3  # above this, rounding soon grows as large as a fault
ALONE = Layout(recompute="full", embedding_waits=False)


def trial_jobs(job: Job, hardware: Hardware) -> tuple[Job, Job, list[str]]:
    """The job on its layout, the same on one process, and in words what was changed."""
    config = job.config
    size = min(job.layout.micro_batch_size, MOST_ROWS)
    # The trial takes the run's paths, which fp32 and a smaller batch would change.
    spread, waits = job.work.spreads_vocabulary(job.layout), job.work.embedding_waits(job.layout)
    split = blocks_per_stage(job.work, job.layout) if job.layout.pp > 1 else ()
    layout = replace(job.layout, micro_batch_size=size, split=split, spread_vocabulary=spread, embedding_waits=waits)
    passes = min(job.layout.microbatches(config.train.batch_size), 2 * layout.pp)
    rows, steps = passes * layout.dp * layout.micro_batch_size, config.verify.steps

    def fits(spec: ModelSpec, layout: Layout) -> bool:
        work = replace(workload_of(config, "fp32", hardware.device_type), spec=spec, batch_size=rows)
        needed = estimate_memory(work, layout).total + estimate_memory(replace(work, compile=False), ALONE).total
        return needed <= USABLE_MEMORY * hardware.memory_per_rank

    spec, layout = next((each for each in _ever_shallower(config.model, layout) if fits(*each)), (None, layout))
    if not spec:
        raise UserError(
            "Even with the fewest blocks that this layout takes, the model does not fit on one device in fp32. Verify "
            "the layout on a smaller one: lower data.seq_len, model.ffn_dim or model.dim."
        )
    train = replace(config.train, precision="fp32", batch_size=rows)
    optim = replace(config.optim, lr=min(config.optim.lr or 0, HIGHEST_RATE))
    changes = [f"{rows} rows a step, at a constant learning rate of {optim.lr:g}"]
    changes += ["dropout is off, since its masks depend on the layout"] * bool(spec.dropout)
    if spec.blocks < config.model.blocks:
        changes.append(f"only {spec.blocks} of the {config.model.blocks} blocks, so that one device holds the model")
    small = replace(config, model=replace(spec, dropout=0.0), train=train, optim=optim)
    trial = replace(job, config=small, layout=layout, steps=steps, rows=steps * rows)
    return trial, replace(trial, config=replace(small, train=replace(train, compile=False)), layout=ALONE), changes


def _ever_shallower(spec: ModelSpec, layout: Layout) -> Iterator[tuple[ModelSpec, Layout]]:
    split = list(layout.split)
    fewest = max(sum(map(bool, split)) or layout.stages - 1, 1 + bool(spec.encoder_layers))
    for blocks in range(spec.blocks, fewest - 1, -1):
        encoder = min(spec.encoder_layers, max(blocks // 2, blocks - spec.layers))
        yield replace(spec, layers=blocks - encoder, encoder_layers=encoder), replace(layout, split=tuple(split))
        if split:
            split[split.index(max(split))] -= 1
