"""The life of one rank in training: join the others, find out where the run stands, train, leave."""

import signal
from contextlib import ExitStack
from dataclasses import replace

from ..conf.schema import Config
from ..model.errors import UserError
from ..parallel.stages import describe
from . import folder, hardware
from .data.dataset import Data
from .job import Job
from .launcher import ignored_by_us
from .process import catching_stop_signals, exit_code
from .report.reporter import reporting
from .start import Start, set_up
from .trainer import Trainer
from .world import World, explaining_out_of_memory, joining


def run(config: Config) -> int:
    with joining(config) as world, ExitStack() as until_the_end:
        team = world.team
        # The leader's settings count, because those such as ${now:...} resolve differently on each rank.
        run_dir = team.from_leader(lambda: folder.run_dir_of(config))
        team.from_leader(lambda: until_the_end.enter_context(folder.locked(run_dir)))
        try:
            return _train(*set_up(replace(config, run=replace(config.run, dir=str(run_dir))), world), world)
        except OSError as error:
            if error.errno not in folder.WRITE_FAILURES:
                raise
            raise UserError(f"Cannot write {error.filename or f'to run.dir={run_dir}'}: {error.strerror}.") from error


def _train(job: Job, data: Data, start: Start, world: World) -> int:
    done, leader = start.progress.step, world.team.rank == 0
    if done >= job.last_step and not start.unrecorded:
        if leader:
            limit = f"train.{job.length_setting if done >= job.steps else 'stop_at'}"
            print(f"This run has reached step {done} already. To go on, raise {limit} and give run.dir={job.dir}")
        return 0
    with catching_stop_signals() as signals:
        with reporting(job, done - bool(start.unrecorded), leader) as report, explaining_out_of_memory(job.layout):
            report.say(f"{ignored_by_us()}{_summary(job, world, data)}\n{start.description}")
            trainer = Trainer(job, world, data, start, report)
            stopped_by = trainer.run(signals)
            if stopped_by:
                saved = "and saved. The same command goes on" if job.config.checkpoint.enabled else "and saved nothing"
                report.say(f"Stopped by {signal.Signals(stopped_by).name} after step {trainer.progress.step}, {saved}.")
            elif job.last_step < job.steps:
                report.say(f"Stopped at train.stop_at={job.last_step}, of {job.steps} steps. The run is in {job.dir}")
            else:
                report.say(f"Done at step {trainer.progress.step}. The run is in {job.dir}")
            if leader and not stopped_by:
                (job.dir / folder.HAS_WORK).touch()
        world.team.meet()  # torchrun would end the leader's last writes if another rank left first
    return exit_code(stopped_by) if stopped_by else 0


def _summary(job: Job, world: World, data: Data) -> str:
    config, layout = job.config, job.layout
    return "\n".join(
        [
            f"Training {config.model.parameter_count:,} parameters on {hardware.describe(world.device, layout.ranks)}, "
            f"in {config.train.precision}{', compiled' if config.train.compile else ''}",
            f"  layout  {describe(job.work, layout)}",
            *(f"  data    {label}: {counts}" for label, _, counts in data.describe()),
            f"  length  {job.steps:,} steps of {config.train.batch_size} x {config.data.seq_len} make "
            f"{job.rows / len(data.training):.3g} epochs",
            f"  optim   {config.optim.name}, lr={config.optim.lr}",
            f"  run     {job.dir}",
        ]
    )
