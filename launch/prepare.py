"""`shardline prepare`: tokenises a run's data ahead of time."""

from ..conf.schema import Config
from ..train.checkpoint.store import newest_readable
from ..train.data.dataset import load_data
from ..train.folder import run_dir_of
from ..train.origin import origin_of_training, tokenizer_for


def run(given: Config) -> None:
    own = newest_readable(run_dir_of(given))
    config, origin = origin_of_training(given, own)
    for label, corpus, counts in load_data(config.data, tokenizer_for(config, origin), config.model).describe():
        print(f"{label}: {counts}\n  in {corpus.folder}")
