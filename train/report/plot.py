"""The loss curve as a picture."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from mmap import mmap
from pathlib import Path

from ..disk import replace_file
from .metrics import mapped

MOST_POINTS = 2000  # of each curve


def plot_loss(metrics_file: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats per token)")
    with mapped(metrics_file) as lines:
        for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o--")):
            points = dict(_points(lines, key))
            axes.plot(list(points), list(points.values()), style, label=label, lw=1)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(image := io.BytesIO(), dpi=120)
    replace_file(picture, image.getvalue())


def _points(lines: mmap | bytes, key: str) -> Iterator[tuple[int, float]]:
    """Spread over the file, and the last one."""
    marker, stride = f'"{key}": '.encode(), len(lines) // MOST_POINTS + 1
    found, last = lines.find(marker), lines.rfind(marker)
    while found >= 0:
        with suppress(ValueError):
            record = json.loads(lines[lines.rfind(b"\n", 0, found) + 1 : lines.find(b"\n", found)])
            yield record["step"], record[key]
        found = lines.find(marker, min(found + stride, last)) if found < last else -1
