"""Picks the command. Nothing heavy is imported until it is known, so that --help answers at once."""

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..train.process import discard_output, ending_quickly, exit_code

COMMANDS = {
    "train": "train a model, starting as many ranks as the layout needs",
    "prepare": "tokenise the data ahead of time",
    "eval": "print the loss and perplexity of run.dir or model.pretrained",
    "generate": "continue generate.prompt with run.dir or model.pretrained",
    "export": "write run.dir or model.pretrained to export.dir, as a Hugging Face model",
    "plan": "predict memory and speed, and rank the layouts of cluster.gpus devices of type cluster.gpu",
    "verify": "check that a layout computes what one process does",
}
ONLY_PRINT = ("generate", "plan")  # so nothing is left undone if they are cut short


@ending_quickly()
def main() -> None:
    parser = argparse.ArgumentParser(
        "shardline",
        description="Train Transformer language models with the same loss on every parallel layout.",
        epilog="Settings follow the command as key=value. `shardline COMMAND --help` lists them.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    command = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[1]  # the rest is Hydra's

    from ..conf.entry import lazily, run_command

    code = 0 if command in ONLY_PRINT else exit_code(signal.SIGPIPE)
    with _while_someone_reads(code):  # once for Hydra's own output, and once inside, where Hydra would report it
        run_command(_while_someone_reads(code)(lazily(f"shardline.launch.{command}")))


@contextmanager
def _while_someone_reads(code: int) -> Iterator[None]:
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        discard_output()
        sys.exit(code)
