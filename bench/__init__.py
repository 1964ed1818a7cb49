"""Benchmarks of shardline against its peers. Run from the repository root."""
