"""`shardline train`: check what can be checked here, then start the ranks."""

from dataclasses import replace

from ..conf.schema import Config
from ..train.checkpoint.store import newest_readable
from ..train.data.locate import training_sources
from ..train.folder import run_dir_of
from ..train.origin import origin_of_training
from ..train.planning import with_planned_layout
from .sweep import job_dir
from .torchrun import ranks_for, start_ranks


def run(given: Config) -> int:
    run_dir = job_dir(run_dir_of(given))
    config, _ = origin_of_training(given, newest_readable(run_dir))
    training_sources(config.data)
    config = with_planned_layout(config)
    return start_ranks("shardline.train", replace(config, run=replace(config.run, dir=str(run_dir))), ranks_for(config))
