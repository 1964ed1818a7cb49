"""`shardline eval`: the loss over all of the validation data, on any layout."""

from ..conf.schema import Config
from ..train import evaluate
from .torchrun import ranks_for, start_ranks


def run(config: Config) -> int | None:
    ranks = ranks_for(config)
    if ranks == 1:
        return evaluate.run(config)
    return start_ranks("shardline.train.evaluate", evaluate.settle(config, ranks)[0], ranks)
