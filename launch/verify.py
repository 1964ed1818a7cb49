"""`shardline verify`: this layout against one process."""

from ..conf.schema import Config
from ..train.origin import origin_of_training
from .torchrun import ranks_for, start_ranks


def run(given: Config) -> int:
    config, _ = origin_of_training(given, None)
    return start_ranks("shardline.train.verify", config, ranks_for(config))
