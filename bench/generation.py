"""Greedy decoding beside transformers: tokens per second, and the time of the whole command."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardline.conf.entry import run_command
from shardline.conf.schema import Config
from shardline.launch.generate import load

from .report import print_table

SENTENCE = "The history of the printing press begins in the fifteenth century, when "
THEIR_COMMAND = """import sys, torch, transformers as t
name, prompt, count = sys.argv[1:]
inputs = t.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
t.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).generate(**inputs, max_new_tokens=int(count))"""

type Contender = Callable[[], list[int]]  # gives the new tokens


def our_settings(model: str, prompt: str, tokens: int) -> list[str]:
    sampling = [f"generate.prompt={prompt}", f"generate.max_new_tokens={tokens}", "generate.temperature=0"]
    return [f"model.pretrained={model}", "train.device=cpu", *sampling]


def ours(settings: list[str]) -> Contender:
    loaded = []

    def keep(config: Config) -> None:
        loaded.extend(load(config))

    with mock.patch.object(sys, "argv", ["shardline", *settings]):
        run_command(keep)
    continuation, decoder = loaded

    def run() -> list[int]:
        "".join(continuation.stream(decoder))
        return continuation.tokens

    return run


def theirs(model: str, prompt: str, tokens: int, dtype: torch.dtype, **options: str) -> Contender:
    loaded, tokenizer = AutoModelForCausalLM.from_pretrained(model, dtype=dtype), AutoTokenizer.from_pretrained(model)
    inputs = tokenizer(prompt, return_tensors="pt")
    options |= {"do_sample": False, "max_new_tokens": tokens, "pad_token_id": tokenizer.eos_token_id}
    return lambda: loaded.generate(**inputs, **options)[0, inputs.input_ids.shape[1] :].tolist()


def race(contenders: dict[str, Contender], repeats: int) -> Iterator[dict[str, str]]:
    """In turns, after an untimed one. The time includes reading the prompt."""
    outputs, speeds = {name: run() for name, run in contenders.items()}, {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            speeds[name].append(len(run()) / (time.perf_counter() - start))
    for name, measured in speeds.items():
        yield {
            "contender": name,
            "tokens/s": f"{statistics.median(measured):.1f}",
            "shardline's lead": f"{statistics.median(speeds['shardline']) / statistics.median(measured):.2f}x",
            "same tokens": str(outputs[name] == outputs["shardline"]),
        }


def seconds_of(*arguments: str) -> float:
    start, offline = time.perf_counter(), os.environ | {"HF_HUB_OFFLINE": "1"}  # the files are cached by now
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=offline)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.generation", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--sentences", type=int, default=1, help="in the prompt, of about 14 tokens each")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    task = args.model, (SENTENCE * args.sentences).strip(), args.tokens
    contenders = {
        "shardline": ours(our_settings(*task)),
        "transformers, fp32": theirs(*task, torch.float32),
        "transformers, bf16": theirs(*task, torch.bfloat16),
    }
    print_table(list(race(contenders, args.repeats)))
    commands = {
        "shardline": ["-m", "shardline.launch", "generate", *our_settings(*task)],
        "transformers, fp32": ["-c", THEIR_COMMAND, *map(str, task)],
    }
    for name, command in commands.items():
        print(f"{name}, the whole command: {statistics.median(seconds_of(*command) for _ in range(3)):.1f} s")


if __name__ == "__main__":
    main()
