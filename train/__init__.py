"""The run: data, the training step, optimizers, checkpoints and reporting."""
