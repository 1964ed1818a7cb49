"""Where a run shows its numbers: the terminal, metrics.jsonl, a plot and wandb."""
