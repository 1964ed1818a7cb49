"""One training run, described the same way for every trainer."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from .shapes import Layout, Settings, Shape

# The peers are given shardline's defaults.
BETAS = (0.9, 0.95)
WEIGHT_DECAY = 0.1
MAX_GRAD_NORM = 1.0
FINAL_LR_FRACTION = 0.1


@dataclass(frozen=True, kw_only=True)
class Job:
    trainer: str
    shape: Shape
    layout: Layout
    device: str
    precision: str
    steps: int
    data: Path  # written by `corpus`
    settings: Settings | None = None  # shardline runs on its defaults
    optimizer: str = "adamw"
    lr: float = 3e-4
    seed: int = 0
    validate: bool = False
    tuned: bool = False  # gives a peer the allocator and scheduler settings that shardline uses
    overrides: tuple[str, ...] = ()  # for shardline

    @property
    def warmup_steps(self) -> int:
        return max(1, round(0.05 * self.steps))

    @property
    def peer_settings(self) -> Settings:
        assert self.settings is not None
        return self.settings


def add_shared_arguments(parser: argparse.ArgumentParser, output: str) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: bf16 where the hardware has it")
    parser.add_argument("--overrides", nargs="+", default=[], metavar="KEY=VALUE", help="passed on to shardline")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds after which a run counts as failed")
    parser.add_argument(
        "--output", type=Path, default=Path("bench/results", output), help="JSON file; logs go to a folder beside it"
    )
