"""The sacreBLEU score of an encoder-decoder's greedy translations of its validation files.

python -m bench.bleu run.dir=runs/multi30k
"""

from dataclasses import replace
from pathlib import Path

import sacrebleu

from shardline.conf.entry import run_command
from shardline.conf.schema import Config
from shardline.launch.generate import load
from shardline.train.continuation import Continuation
from shardline.train.data.readers import DataFile
from shardline.train.origin import origin_of_inference


def score(given: Config) -> None:
    (first, decoder), (config, _) = load(given), origin_of_inference(given)
    paths = config.data.val_path, config.data.val_target_path
    sources, references = (list(DataFile(Path(path or "")).counted_lines()) for path in paths)
    translations = []
    for source in sources:
        asked = replace(config, generate=replace(config.generate, prompt=source, temperature=0))
        translations.append("".join(Continuation(first.tokenizer, asked, first.context).stream(decoder)))
    metric = sacrebleu.BLEU()
    print(metric.corpus_score(translations, [references]), metric.get_signature(), sep="\n")


if __name__ == "__main__":
    run_command(score)
