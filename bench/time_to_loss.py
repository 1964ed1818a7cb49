"""Time to the validation loss that transformers + accelerate reaches with AdamW, on real text.

Every run is a complete schedule. Heats find each contender's learning rate, and about how many steps it needs on each
seed. Times come only from the finals, where the contenders take turns, because a machine's speed drifts over minutes.
"""

import argparse
import json
import math
import statistics
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from . import corpus, machine
from .job import Job, add_shared_arguments
from .report import print_table
from .runner import Runner
from .shapes import LAYOUTS, Settings, Shape


@dataclass(frozen=True)
class Preset:
    shape: Shape
    layout: str
    steps: int  # of the baseline
    val_rows: int
    first_lr: dict[str, float]  # by optimizer; the sweep walks from here


PRESETS = {
    "cpu": Preset(
        Shape(dim=192, layers=4, heads=4, kv_heads=2, ffn_dim=512, vocab_size=2048, seq_len=256, rows=16),
        layout="dp2", steps=400, val_rows=128, first_lr={"adamw": 2e-3, "muon": 1.2e-2},
    ),
    "small": Preset(
        Shape(dim=128, layers=4, heads=4, kv_heads=2, ffn_dim=384, vocab_size=1024, seq_len=128, rows=16),
        layout="dp2", steps=600, val_rows=256, first_lr={"adamw": 3e-3, "muon": 2.4e-2},
    ),
    "cuda": Preset(
        Shape(dim=512, layers=8, heads=8, kv_heads=2, ffn_dim=1408, vocab_size=8192, seq_len=1024, rows=32),
        layout="single", steps=500, val_rows=256, first_lr={"adamw": 1.5e-3, "muon": 3e-3},
    ),
}  # fmt: skip
BASELINE = "transformers-adamw"
CONTENDERS = [BASELINE, "shardline-muon", "shardline-adamw", "transformers-muon"]
LENGTHS = [0.25, 0.35, 0.5, 0.7, 1.0, 1.4]  # of a schedule, as fractions of the baseline's
SWEEP_LENGTH = {"adamw": 1.0, "muon": 0.35}  # near where each is expected to reach the target
MAX_SWEEP_MOVES = 4
LENGTHENING = 1.03  # of a final that misses its target
NO_TARGET = "Without the baseline there is no target."


@dataclass(frozen=True)
class Score:
    contender: str
    lr: float
    seed: int
    steps: int
    val_loss: float = math.inf
    train_seconds: float = math.inf  # the first step, which compiles, counted as a typical one
    wall_seconds: float = math.inf  # of the whole process: start-up, compilation from a warm cache, and validation too


@dataclass(frozen=True)
class Entry:
    contender: str
    lr: float
    steps: dict[int, int | None]  # by seed. None: it never reached the target


class Race:
    def __init__(self, template: Job, runner: Runner) -> None:
        self.template = template
        self.runner = runner
        self.heats: dict[tuple[str, float, int, float], Score] = {}

    def job(self, contender: str, lr: float, seed: int, steps: int) -> Job:
        trainer, optimizer = contender.split("-")
        return replace(self.template, trainer=trainer, optimizer=optimizer, lr=lr, seed=seed, steps=steps)

    def run(self, contender: str, lr: float, seed: int, steps: int) -> Score:
        job = self.job(contender, lr, seed, steps)
        [outcome] = self.runner.run(job)
        val_loss = math.nan if outcome.error else outcome.metrics[-1]["val_loss"]
        result = f"FAILED: {outcome.error}" if outcome.error else f"validation loss {val_loss:.4f}"
        print(f"{contender} lr {lr:g} seed {seed} {steps} steps: {result}", flush=True)
        if not math.isfinite(val_loss):
            return Score(contender, lr, seed, steps)
        seconds = [job.shape.tokens_per_step / step["tokens_per_s"] for step in outcome.metrics[1:]]
        training = sum(seconds) + statistics.median(seconds)
        return Score(contender, lr, seed, steps, val_loss, training, outcome.wall_seconds)

    def heat(self, contender: str, lr: float, seed: int, length: float) -> Score:
        key = contender, lr, seed, length
        if key not in self.heats:
            self.heats[key] = self.run(contender, lr, seed, round(length * self.template.steps))
        return self.heats[key]

    def sweep(self, contender: str, lr: float, seed: int, length: float) -> float:
        """Walks by factors of two to a learning rate that beats both its neighbours."""
        for _ in range(MAX_SWEEP_MOVES):
            best = min([lr, lr / 2, lr * 2], key=lambda rate: self.heat(contender, rate, seed, length).val_loss)
            if best == lr:
                break
            lr = best
        return lr

    def reach(self, contender: str, lr: float, seed: int, length: float, target: float) -> int | None:
        """The steps that it needs. Tries shorter or longer schedules, from `length`, until two bracket the target."""

        def at(index: int) -> Score:
            return self.heat(contender, lr, seed, LENGTHS[index])

        index = LENGTHS.index(length)
        while at(index).val_loss > target:
            index += 1
            if index == len(LENGTHS):
                return None
        while index > 0 and at(index - 1).val_loss <= target:
            index -= 1
        if index == 0 or math.isinf(at(index - 1).val_loss):
            return at(index).steps
        missed, reached = at(index - 1), at(index)
        weight = (missed.val_loss - target) / (missed.val_loss - reached.val_loss)
        return math.ceil(missed.steps + weight * (reached.steps - missed.steps))

    def final(self, entry: Entry, seed: int, target: float) -> Score | None:
        """A run that does reach the target, which the heats only promise."""
        steps = entry.steps[seed]
        while steps and steps <= round(LENGTHS[-1] * self.template.steps):
            score = self.run(entry.contender, entry.lr, seed, steps)
            if math.isinf(score.val_loss):
                break
            if score.val_loss <= target:
                return score
            steps = math.ceil(steps * LENGTHENING)
        return None


def summarise(entry: Entry, scores: list[Score | None], baselines: list[Score]) -> dict[str, str]:
    cells = {"contender": entry.contender, "lr": f"{entry.lr:g}"}
    for field, title in {"steps": "steps", "train_seconds": "training s", "wall_seconds": "wall s"}.items():
        values = [getattr(score, field) if score else math.inf for score in scores]
        ratio = sum(values) / sum(getattr(baseline, field) for baseline in baselines)
        cells[f"{title} by seed"] = ", ".join(f"{value:.1f}" if math.isfinite(value) else "-" for value in values)
        cells[f"{title} ratio"] = f"{ratio:.2f}x" if math.isfinite(ratio) else "not reached"
    return cells


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.time_to_loss", description=__doc__)
    add_shared_arguments(parser, output="time_to_loss.json")
    parser.add_argument("--corpus", type=Path, help="text file or folder; default: Python's manual and sources")
    parser.add_argument("--preset", choices=PRESETS, help="default: the device's")
    parser.add_argument("--steps", type=int, help="of the baseline; default: the preset's")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--contenders", nargs="*", choices=CONTENDERS[1:], default=CONTENDERS[1:])
    return parser.parse_args()


def run_heats(args: argparse.Namespace, preset: Preset, race: Race) -> list[Entry]:
    """The baseline's entry is the first."""
    entries: list[Entry] = []
    for contender in [BASELINE, *args.contenders]:
        optimizer = contender.split("-")[1]
        lr, length = preset.first_lr[optimizer], SWEEP_LENGTH[optimizer]
        if math.isinf(race.run(contender, lr, args.seeds[0], steps=2).val_loss):  # this also fills the caches
            if contender == BASELINE:
                raise SystemExit(NO_TARGET)
            continue
        lr = race.sweep(contender, lr, args.seeds[0], length)
        if contender == BASELINE:
            steps = dict.fromkeys(args.seeds, race.template.steps)
        else:
            targets = {seed: race.heat(BASELINE, entries[0].lr, seed, 1.0).val_loss for seed in args.seeds}
            steps = {seed: race.reach(contender, lr, seed, length, target) for seed, target in targets.items()}
        entries.append(Entry(contender, lr, steps))
    return entries


def run_finals(race: Race, baseline: Entry, rivals: list[Entry]) -> list[dict[str, str]]:
    baselines: list[Score] = []
    finals: list[list[Score | None]] = [[] for _ in rivals]
    for seed in baseline.steps:
        baselines.append(race.run(baseline.contender, baseline.lr, seed, race.template.steps))
        if math.isinf(baselines[-1].val_loss):
            raise SystemExit(NO_TARGET)
        for rival, scores in zip(rivals, finals, strict=True):
            scores.append(race.final(rival, seed, baselines[-1].val_loss))
    print("\nTarget by seed:", ", ".join(f"{score.val_loss:.4f}" for score in baselines), end="\n\n")
    everyone = zip([baseline, *rivals], [[*baselines], *finals], strict=True)
    return [summarise(entry, scores, baselines) for entry, scores in everyone]


def main() -> None:
    args = parse_arguments()
    machine.confine(args.device)
    preset = PRESETS[args.preset or args.device]
    shape, layout, steps = preset.shape, LAYOUTS[preset.layout], args.steps or preset.steps
    with tempfile.TemporaryDirectory() as data:
        train_tokens = (round(LENGTHS[-1] * steps) + 1) * shape.tokens_per_step
        corpus.write_text(Path(data), args.corpus, shape.vocab_size, train_tokens, preset.val_rows * shape.seq_len)
        template = Job(
            trainer="transformers",
            shape=shape,
            layout=layout,
            device=args.device,
            precision=args.precision or machine.default_precision(args.device),
            steps=steps,
            data=Path(data),
            settings=Settings(micro_batch=shape.rows // layout.dp),
            validate=True,
            overrides=tuple(args.overrides),
        )
        race = Race(template, Runner(args.output, args.timeout))
        baseline, *rivals = run_heats(args, preset, race)
        table = run_finals(race, baseline, rivals)
    heats = list(map(asdict, race.heats.values()))
    args.output.write_text(json.dumps({"precision": template.precision, "heats": heats, "table": table}, indent=1))
    print_table(table)


if __name__ == "__main__":
    main()
