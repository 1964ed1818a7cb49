"""The life of one rank in training: join the others, find out where the run stands, train, leave."""

import signal
import uuid
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..conf.schema import Config
from ..model.errors import UserError
from . import folder, hardware
from .checkpoint.resume import changed_settings, newest_usable, require_same_run
from .checkpoint.store import Checkpoint, Damaged, remove_partial, set_aside
from .data.dataset import Data, load_data
from .job import Job, Progress, check_cpu_compiler, check_memory, checked_layout, make_job
from .optim.schedule import learning_rate
from .origin import context_of, origin_of_training, tokenizer_for
from .process import catching_stop_signals, exit_code
from .report.metrics import Metrics, last_recorded
from .report.reporter import reporting
from .trainer import Start, Trainer
from .world import World, explaining_out_of_memory, joining

BYTES_PER_PARAMETER = 12  # at the least: a weight, its gradient and one moment


def run(config: Config) -> int:
    with joining(config) as world, ExitStack() as until_the_end:
        team = world.team
        # The leader's settings count, because those such as ${now:...} resolve differently on each rank.
        run_dir = team.from_leader(lambda: Path(config.run.dir or folder.default_run_dir(config)).expanduser())
        team.from_leader(lambda: until_the_end.enter_context(folder.locked(run_dir)))
        try:
            return _train(*_set_up(replace(config, run=replace(config.run, dir=str(run_dir))), world), world)
        except OSError as error:
            if error.errno not in folder.WRITE_FAILURES:
                raise
            raise UserError(f"Cannot write {error.filename or f'to run.dir={run_dir}'}: {error.strerror}.") from error


def _set_up(given: Config, world: World) -> tuple[Job, Data, Start]:
    """Checks everything, and changes the run folder only once the job is accepted."""
    team, run_dir = world.team, Path(given.run.dir or "")
    own, damaged = newest_usable(run_dir, team)
    if not own:
        team.from_leader(lambda: folder.require_nothing_to_lose(run_dir))
    config, origin = team.from_leader(lambda: origin_of_training(given, own))  # a live run's newest step changes
    layout = checked_layout(config, team.size)
    if config.train.compile and world.device.type == "cpu":
        check_cpu_compiler()

    tokenizer = tokenizer_for(config, origin)
    data = team.one_per_machine_first(lambda: load_data(config.data, tokenizer))
    progress = own.progress if own else Progress()
    job = team.from_leader(
        lambda: make_job(config, layout, world.hardware, tokenizer.size, len(data.training), progress)
    )
    check_memory(job, world.hardware, BYTES_PER_PARAMETER)
    if own:
        require_same_run(own, job.config, data.fingerprints)
    weights = own.weights() if own else origin.checked_weights(team) if origin else None
    team.from_leader(lambda: _clear_up(run_dir, damaged))
    context = max(config.data.seq_len, context_of(config, origin) if origin else 0)
    unrecorded = team.from_leader(lambda: _unrecorded(run_dir, own)) if own else None
    run_id, description = own.identity if own else uuid.uuid4().hex, _about_start(job, own, origin and origin.label)
    return job, data, Start(run_id, progress, weights, context, description, unrecorded)


def _unrecorded(run_dir: Path, own: Checkpoint) -> Metrics | None:
    step = own.progress.step
    recorded = last_recorded(run_dir / folder.METRICS, step)
    if recorded < step - 1:
        print(f"warning: {run_dir / folder.METRICS} has lost steps {recorded + 1} to {step - 1}.", flush=True)
    return Metrics.of(own.metrics) if recorded < step else None


def _clear_up(run_dir: Path, damaged: list[Damaged]) -> None:
    for checkpoint, fault in (error.args for error in damaged):
        print(
            f"warning: {checkpoint} is damaged: {fault}. It is set aside as {set_aside(checkpoint, 'damaged').name}.",
            flush=True,
        )
    remove_partial(run_dir)


def _train(job: Job, data: Data, start: Start, world: World) -> int:
    done, leader = start.progress.step, world.team.rank == 0
    if done >= job.last_step and not start.unrecorded:
        if leader:
            limit = f"train.{job.length_setting if done >= job.steps else 'stop_at'}"
            print(f"This run has reached step {done} already. To go on, raise {limit} and give run.dir={job.dir}")
        return 0
    with catching_stop_signals() as signals:
        with reporting(job, done - bool(start.unrecorded), leader) as report, explaining_out_of_memory(job.layout):
            report.say(f"{_summary(job, world, data)}\n{start.description}")
            trainer = Trainer(job, world, data, start, report)
            stopped_by = trainer.run(signals)
            if stopped_by:
                saved = "and saved. The same command goes on" if job.config.checkpoint.enabled else "and saved nothing"
                report.say(f"Stopped by {signal.Signals(stopped_by).name} after step {trainer.progress.step}, {saved}.")
            else:
                report.say(f"Done at step {trainer.progress.step}. The run is in {job.dir}")
            if leader and not stopped_by:
                (job.dir / folder.HAS_WORK).touch()
        world.team.meet()  # torchrun would end the leader's last writes if another rank left first
    return exit_code(stopped_by) if stopped_by else 0


def _about_start(job: Job, own: Checkpoint | None, origin: str | None) -> str:
    if not own:
        return f"Starting from {origin or 'random weights'}, with model.dropout={job.config.model.dropout}."
    step = own.progress.step
    next_rate = learning_rate(job.config.optim, min(step + 1, job.steps), job.steps)
    return (
        f"Resuming after step {step}, at a learning rate of {next_rate:.3g}. "
        f"Changed settings: {changed_settings(own.config, job.config) or 'none'}."
    )


def _summary(job: Job, world: World, data: Data) -> str:
    config, layout = job.config, job.layout
    return "\n".join(
        [
            f"Training {config.model.parameter_count:,} parameters on {hardware.describe(world.device, layout.ranks)}, "
            f"in {config.train.precision}{', compiled' if config.train.compile else ''}",
            f"  layout  tp={layout.tp} pp={layout.pp} dp={layout.dp} zero={layout.zero} "
            f"micro_batch_size={layout.micro_batch_size} recompute={layout.recompute}",
            *(f"  data    {label}: {counts}" for label, _, counts in data.describe()),
            f"  length  {job.steps:,} steps of {config.train.batch_size} x {config.data.seq_len} make "
            f"{job.rows / len(data.training):.3g} epochs",
            f"  optim   {config.optim.name}, lr={config.optim.lr}",
            f"  run     {job.dir}",
        ]
    )
