"""Throughput results as Markdown tables. As a program, prints those of the JSON files that it is given, merged."""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from .machine import Machine


@dataclass(frozen=True)
class Row:
    shape: str
    layout: str
    trainer: str
    settings: str = ""
    tuned: bool = False
    error: str | None = None
    wall_seconds: float = 0.0
    tokens_per_s: float = 0.0  # the median of the next
    step_tokens_per_s: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    flops_per_rank: float = 0.0
    tensor_bytes: int = 0
    resident_bytes: int = 0

    @property
    def is_ours(self) -> bool:
        return self.trainer.startswith("shardline")

    @property
    def label(self) -> str:
        return self.trainer + (" + our tuning" if self.tuned else "")

    def __str__(self) -> str:
        result = f"FAILED: {self.error}" if self.error else f"{self.tokens_per_s:,.0f} tokens/s"
        return f"{self.shape} {self.layout} {self.label} ({self.settings}) [{self.wall_seconds:.0f} s]: {result}"


def print_table(lines: list[dict[str, str]]) -> None:
    header = {column: column for column in lines[0]}
    widths = {column: max(len(line[column]) for line in [header, *lines]) for column in header}
    rule = {column: "-" * width for column, width in widths.items()}
    for line in [header, rule, *lines]:
        print("|", " | ".join(line[column].ljust(width) for column, width in widths.items()), "|")


def print_tables(machine: Machine, precision: str, rows: list[Row]) -> None:
    print(f"\n{machine.name}, {precision}; matmul ceiling {machine.matmul_flops / 1e9:,.0f} GFLOP/s per rank")
    fastest: dict[tuple[str, str, str], Row] = {}
    leanest: dict[tuple[str, str], int] = {}  # a peer's leanest setting is seldom its fastest, which the table shows
    for row in _pooled([row for row in rows if not row.error]):
        key = row.shape, row.layout, row.label
        if row.tokens_per_s > (fastest[key].tokens_per_s if key in fastest else 0):
            fastest[key] = row
        if not row.is_ours:
            leanest[key[:2]] = min(row.tensor_bytes, leanest.get(key[:2], row.tensor_bytes))
    for shape in dict.fromkeys(row.shape for row in fastest.values()):
        table = sorted((row for row in fastest.values() if row.shape == shape), key=lambda row: row.layout)
        print(f"\n{shape}\n")
        print_table([_cells(row, table, leanest.get((shape, row.layout), 0), machine) for row in table])
    for row in rows:
        if row.error:
            print(f"\n{row}")


def _pooled(rows: list[Row]) -> Iterator[Row]:
    """One row for all the turns of a job."""
    turns: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        turns[row.shape, row.layout, row.label, row.settings].append(row)
    for first, *others in turns.values():
        speeds = [speed for row in (first, *others) for speed in row.step_tokens_per_s]
        speed = statistics.median(speeds)
        flops = first.flops_per_rank * speed / first.tokens_per_s
        yield replace(first, tokens_per_s=speed, step_tokens_per_s=speeds, flops_per_rank=flops)


def _cells(row: Row, table: list[Row], leanest: int, machine: Machine) -> dict[str, str]:
    peers = [other for other in table if other.layout == row.layout and not other.is_ours]
    stock = [peer for peer in peers if not peer.tuned]
    cells = {
        "layout": row.layout,
        "trainer": row.label,
        "settings": row.settings,
        "tokens/s": f"{row.tokens_per_s:,.0f}",
        "quartiles": "-".join(f"{speed:,.0f}" for speed in np.percentile(row.step_tokens_per_s, [25, 75])),
        "vs best peer": _ratio(row.tokens_per_s, max((peer.tokens_per_s for peer in stock), default=0)),
    }
    if any(other.tuned for other in table):
        cells["vs best with our tuning"] = _ratio(row.tokens_per_s, max((p.tokens_per_s for p in peers), default=0))
    cells["of ceiling"] = f"{row.flops_per_rank / machine.matmul_flops:.0%}"
    if machine.datasheet_flops:
        cells["MFU"] = f"{row.flops_per_rank / machine.datasheet_flops:.1%}"
    return cells | {
        "tensor MiB": f"{row.tensor_bytes / 2**20:,.0f}",
        "vs leanest peer": _ratio(row.tensor_bytes, leanest),
        "resident MiB": f"{row.resident_bytes / 2**20:,.0f}",
    }


def _ratio(value: float, baseline: float) -> str:
    return f"{value / baseline:.2f}x" if baseline else "-"


if __name__ == "__main__":
    files = [json.loads(Path(name).read_text()) for name in sys.argv[1:]]
    merged = [Row(**row) for file in files for row in file["rows"]]
    print_tables(Machine(**files[0]["machine"]), files[0]["precision"], merged)
