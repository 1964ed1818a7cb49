"""The loss curve as a picture."""

import json
from pathlib import Path


def plot_loss(metrics_file: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    with metrics_file.open() as lines:
        records = [json.loads(line) for line in lines]
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats per token)")
    for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o--")):
        known = [record for record in records if record.get(key) is not None]
        axes.plot([record["step"] for record in known], [record[key] for record in known], style, label=label, lw=1)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture, dpi=120)
