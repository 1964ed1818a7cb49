import json
from pathlib import Path

import numpy as np

from shardline.conf.schema import DataConfig
from shardline.model.batch import NO_TARGET
from shardline.model.spec import ModelSpec
from shardline.train.data.dataset import load_data, make_tokenizer

EOS = 256


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def write(files, folder="data"):
    Path(folder).mkdir(exist_ok=True)
    for name, content in files.items():
        Path(folder, name).write_bytes(content)


def data_of(files=None, held_out=False, **settings):
    """In the working folder. Unless some is `held_out`, the training data also validates."""
    write(files or {})
    settings = {"path": "data", "cache_dir": "cache"} | settings
    config = DataConfig(**{"val_path": None if held_out else settings["path"]} | settings)
    return load_data(config, make_tokenizer(config), ModelSpec())


def corpus_of(files=None, **settings):
    return data_of(files, **settings).training.sources[0].corpus


def texts_in(corpus):
    """Of bytes."""
    return [bytes(ids[:-1].tolist()).decode() for ids in np.split(corpus.tokens, corpus.ends[:-1])]


def everything(rows):
    return rows.batch(np.arange(len(rows)))


def targets_in(batch):
    return batch.targets[batch.targets != NO_TARGET].tolist()
