"""The order of rows: a new shuffle each epoch, which any rank can index without a table or any state."""

import numpy as np

ROUNDS = 6


def shuffled(draws: np.ndarray, rows: int, seed: int, stream: int = 0) -> np.ndarray:
    """The row for each of `draws`, which count from the start of training. Each epoch draws every row once."""
    epochs, places = np.divmod(draws.astype(np.uint64), np.uint64(rows))
    keys = _mix(_mix(_mix(np.full_like(epochs, seed)) + np.uint64(stream)) + epochs)
    half = np.uint64(max((rows - 1).bit_length() + 1, 2) // 2)
    # A Feistel network permutes 4**half numbers. Repeating it on those that land outside permutes just `rows`.
    outside = np.ones(len(draws), dtype=bool)
    while outside.any():
        places[outside] = _feistel(places[outside], keys[outside], half)
        outside = places >= rows
    return places.astype(np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, half: np.uint64) -> np.ndarray:
    mask = (np.uint64(1) << half) - np.uint64(1)
    left, right = values >> half, values & mask
    for _ in range(ROUNDS):
        keys = _mix(keys)
        left, right = right, left ^ (_mix(right ^ keys) & mask)
    return (left << half) | right


def _mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 hash."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
