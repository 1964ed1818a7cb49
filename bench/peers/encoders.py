"""T5 or BERT in transformers + accelerate. Prints the targets per second.

T5's pairs are padded to the longest of a batch. `sorted` batches pairs of like length, as `group_by_length` does.
"""

import gzip
import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator

from ..job import BETAS, MAX_GRAD_NORM, WEIGHT_DECAY

SORTED_AMONG = 50  # batches, as in transformers' LengthGroupedSampler
NO_DROPOUT = {"t5": {"dropout_rate": 0}, "bert": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}}


def lines_of(path: str) -> list[str]:
    content = Path(path).read_bytes()
    return (gzip.decompress(content) if path.endswith(".gz") else content).decode().splitlines()


def pair_batches(job: dict[str, Any], tokenizer: Any, rank: int) -> Iterator[Any]:
    """Both ranks get batches of the same lengths, so that neither waits."""
    pairs = list(zip(lines_of(job["source"]), lines_of(job["target"]), strict=True))
    random.Random(0).shuffle(pairs)
    examples = [
        tokenizer(source, text_target=target, truncation=True, max_length=job["seq_len"])
        for source, target in pairs[:9000]
    ]
    size = round(job["targets"] / statistics.mean(len(each["labels"]) for each in examples))
    examples = examples[: size * SORTED_AMONG]
    if "sorted" in job["settings"]:
        examples.sort(key=lambda each: len(each["input_ids"]) + len(each["labels"]))
    collate, count = transformers.DataCollatorForSeq2Seq(tokenizer), len(examples) // size
    # The timed ones are spread evenly from short to long.
    timed = [int((step + 0.5) / job["steps"] * count) for step in range(job["steps"])]
    for number in [*islice(cycle(timed), job["untimed"]), *timed]:
        yield collate(examples[number * size : (number + 1) * size][rank::2])


def masked_batches(job: dict[str, Any], tokenizer: Any, rank: int) -> Iterator[Any]:
    rows = torch.tensor(tokenizer(" ".join(lines_of(job["source"])[:9000])).input_ids).split(job["seq_len"])
    collate = transformers.DataCollatorForLanguageModeling(tokenizer)
    for step in range(job["untimed"] + job["steps"]):
        yield collate(list(rows[step * job["rows"] : (step + 1) * job["rows"]][rank::2]))


def main() -> None:
    job = json.loads(sys.argv[1])
    accelerator = Accelerator(
        cpu=job["device"] == "cpu", mixed_precision="bf16" if job["precision"] == "bf16" else "no"
    )
    family = transformers.AutoConfig.from_pretrained(job["model"]).model_type
    loader = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForMaskedLM
    model = loader.from_pretrained(job["model"], **NO_DROPOUT[family]).train()
    model.config.use_cache = False
    if "compiled" in job["settings"]:
        for block in (
            [*model.encoder.block, *model.decoder.block] if family == "t5" else [*model.bert.encoder.layer, model.cls]
        ):
            block.compile(dynamic=family == "t5")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, BETAS, weight_decay=WEIGHT_DECAY, fused=True)
    model, optimizer = accelerator.prepare(model, optimizer)
    assert accelerator.num_processes == 2

    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    make, speeds = pair_batches if family == "t5" else masked_batches, []
    for batch in list(make(job, tokenizer, accelerator.process_index)):
        batch, began = {key: value.to(accelerator.device) for key, value in batch.items()}, time.perf_counter()
        accelerator.backward(model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        count = accelerator.reduce((batch["labels"] != -100).sum()).item()
        targets = count if family == "t5" else job["targets"]  # both sides mask equal shares of equal rows
        speeds.append(targets / (time.perf_counter() - began))
    if accelerator.is_main_process:
        print(statistics.median(speeds[job["untimed"] :]))
    accelerator.end_training()


if __name__ == "__main__":
    main()
