"""`shardline verify`: this layout against one process."""

from ..conf.schema import Config
from ..train.origin import origin_of_training
from ..train.planning import with_planned_layout
from .torchrun import ranks_for, start_ranks


def run(given: Config) -> int:
    config = with_planned_layout(origin_of_training(given, None)[0])
    return start_ranks("shardline.train.verify", config, ranks_for(config))
