"""Checkpoints that any layout can open."""
