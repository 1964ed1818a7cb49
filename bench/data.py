"""The data path: preparing beside the tokenizer alone and `datasets.map`, waiting for batches, and resuming late."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from .corpus import python_texts
from .report import print_table
from .runner import LOCAL_ONLY, read_metrics

DOCUMENT_CHARACTERS = 2000
SHARDLINE = ["-m", "shardline.launch"]
# Each prints the seconds of its work, without its imports.
TOKENIZER_ALONE = """import json, sys, time, transformers
backend = transformers.AutoTokenizer.from_pretrained(sys.argv[1]).backend_tokenizer
texts = [json.loads(line)["text"] for line in open(sys.argv[2])]
start = time.perf_counter()
for first in range(0, len(texts), 1000):
    backend.encode_batch_fast(texts[first : first + 1000])
print(time.perf_counter() - start)"""
DATASETS_MAP = """import os, sys, time, datasets, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
def encode(rows):
    if "text" in rows:
        return tokenizer(rows["text"], return_attention_mask=False)
    masks = {"chat_template": sys.argv[4], "return_assistant_tokens_mask": True} if sys.argv[4:] else {}
    return tokenizer.apply_chat_template(rows["messages"], tokenizer_kwargs={"return_attention_mask": False}, **masks)
start = time.perf_counter()
rows = datasets.load_dataset("json", data_files=sys.argv[2], split="train", cache_dir=sys.argv[3])
rows.map(encode, batched=True, num_proc=len(os.sched_getaffinity(0)), remove_columns=rows.column_names)
print(time.perf_counter() - start)"""
# transformers finds the replies only in a template that marks them.
MARKED_CHATML = """{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}\
{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}\
{{ '\n' }}{% endfor %}"""
PREPARE = """import sys, time
from shardline.launch import cli, prepare
load_data = prepare.load_data
def timed(*arguments):
    start = time.perf_counter()
    data = load_data(*arguments)
    print(time.perf_counter() - start, file=sys.__stdout__)
    return data
prepare.load_data, sys.stdout = timed, sys.stderr
cli.main()"""


def python(*arguments: object) -> tuple[str, float, int]:
    """Its last line, its seconds, and the peak resident bytes of its largest process."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdout=output, stderr=log, env=os.environ | LOCAL_ONLY
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0), log.seek(0)
        if process.returncode:
            raise SystemExit(log.read())
        return output.read().splitlines()[-1], seconds, usage.ru_maxrss * 1024


def write_corpus(folder: Path, megabytes: int) -> None:
    """Python's documentation and sources: as rows of text, as one text, and as conversations of four messages."""
    texts = itertools.chain.from_iterable(python_texts() for _ in itertools.count())
    documents = (
        text[at : at + DOCUMENT_CHARACTERS] for text in texts for at in range(0, len(text), DOCUMENT_CHARACTERS)
    )
    with (
        open(folder / "rows.jsonl", "w") as rows,
        open(folder / "one.txt", "wb") as one,
        open(folder / "chat.jsonl", "w") as chat,
    ):
        while one.tell() < megabytes * 10**6:
            text = next(documents)
            one.write(text.encode())
            print(json.dumps({"text": text}), file=rows)
            turns = [text[turn * len(text) // 4 : (turn + 1) * len(text) // 4] for turn in range(4)]
            messages = [
                {"role": role, "content": turn} for role, turn in zip(["user", "assistant"] * 2, turns, strict=True)
            ]
            print(json.dumps({"messages": messages}), file=chat)


def preparation(folder: Path, tokenizer: str, megabytes: int, small: bool) -> Iterator[dict[str, str]]:
    """A `small` corpus is timed three times, and as conversations too."""
    write_corpus(folder, megabytes)
    cache = folder / "cache"
    ours = ["-c", PREPARE, "prepare", f"data.tokenizer={tokenizer}", f"data.cache_dir={cache}", "data.seq_len=2048"]
    contenders = [
        ("rows.jsonl", "the tokenizer alone", ["-c", TOKENIZER_ALONE, tokenizer, folder / "rows.jsonl"]),
        ("one.txt", "shardline", [*ours, f"data.path={folder}/one.txt"]),
    ]
    for file in ["rows.jsonl", "chat.jsonl"][: 1 + small]:
        contenders.append((file, "shardline", [*ours, f"data.path={folder / file}"]))
        contenders.append((file, "datasets.map", ["-c", DATASETS_MAP, tokenizer, folder / file, cache]))
    if small:
        contenders.append(("chat.jsonl", "datasets.map, with targets", [*contenders[-1][2], MARKED_CHATML]))
    for file, name, command in contenders:
        runs = []
        for _ in range(3 if small else 1):
            work, whole, memory = python(*command)
            runs.append((float(work), whole, memory))
            shutil.rmtree(cache, ignore_errors=True)
        work, whole, memory = statistics.median_low(runs)
        yield {
            "MB": str(megabytes),
            "file": file,
            "contender": name,
            "MB/s": f"{megabytes / work:.2f}",
            "whole command s": f"{whole:.1f}",
            "resident MiB": f"{memory >> 20}",
        }


def waiting(folder: Path, file: str) -> float:
    """The share of training's time, for the default model: its steps are the shortest."""
    run_dir = folder / f"run-{file}"
    settings = [f"data.path={folder / file}", "data.chat_template=plain", f"data.cache_dir={folder}/cache"]
    python(*SHARDLINE, "train", *settings, "train.steps=40", "eval.max_rows=1", f"run.dir={run_dir}")
    steps = read_metrics(run_dir / "metrics.jsonl")[1:]
    return sum(step["data_seconds"] for step in steps) / sum(16 * 256 / step["tokens_per_s"] for step in steps)


def resuming(folder: Path, step: int) -> float:
    """Seconds for a command that resumes after `step` and makes one more. The run so far is made up from one step."""
    from shardline.train.disk import checksum

    template, run_dir = folder / f"template-{step}", folder / "resumed"
    train = [*SHARDLINE, "train", f"data.path={folder}/rows.jsonl", f"data.cache_dir={folder}/cache"]
    train += ["train.steps=2000000", "train.compile=false"]
    python(*train, f"run.dir={template}", "train.stop_at=1")
    [record] = read_metrics(template / "metrics.jsonl")
    with open(template / "metrics.jsonl", "w") as lines:
        lines.writelines(
            json.dumps(record | {"step": done} | ({} if done % 100 else {"val_loss": 1.0})) + "\n"
            for done in range(1, step + 1)
        )
    saved = (template / "checkpoints/step-1").rename(template / f"checkpoints/step-{step}")
    state, checksums = (json.loads((saved / name).read_text()) for name in ("state.json", "checksums.json"))
    state["progress"] = {key: value * step for key, value in state["progress"].items()}
    (saved / "state.json").write_text(json.dumps(state))
    (saved / "checksums.json").write_text(json.dumps(checksums | {"state.json": checksum(saved / "state.json")}))

    seconds = []
    for _ in range(3):
        shutil.rmtree(run_dir, ignore_errors=True)
        shutil.copytree(template, run_dir)
        os.sync()
        seconds.append(python(*train, f"run.dir={run_dir}", f"train.stop_at={step + 1}")[1])
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.data", description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with a chat template")
    parser.add_argument("--megabytes", nargs="*", type=int, default=[20, 200])
    parser.add_argument("--only-preparation", action="store_true")
    args = parser.parse_args()
    subprocess.run(
        [sys.executable, "-c", f"import transformers as t; t.AutoTokenizer.from_pretrained({args.tokenizer!r})"],
        check=True,
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for size in args.megabytes:
            print_table(list(preparation(folder, args.tokenizer, size, small=size == args.megabytes[0])))
        if args.only_preparation:
            return
        write_corpus(folder, 20)
        for file in ("rows.jsonl", "chat.jsonl"):
            print(f"Training on {file} waits for data {waiting(folder, file):.3%} of its time", flush=True)
        for step in (1, 1_000_000):
            print(f"Resuming after step {step:,} and making one more: {resuming(folder, step):.2f} s", flush=True)


if __name__ == "__main__":
    main()
