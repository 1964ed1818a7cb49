"""Initial weights that depend on the seed and a parameter's logical name, and on nothing else."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from .parameters import Piece, Placed
from .spec import ModelSpec

# Each tile of rows has its own random stream, so a rank draws only the tiles that it holds.
TILE_ROWS = 256


def initialise(weights: Placed, spec: ModelSpec, seed: int) -> None:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda placed: _fill(placed[0], placed[1], spec, seed), weights))


def _fill(piece: Piece, values: Tensor, spec: ModelSpec, seed: int) -> None:
    if len(piece.shape) == 1:
        # T5 shrinks its head's input, for an embedding that starts far larger than ours. The last norm makes up for it.
        gain = math.sqrt(spec.dim) if spec.scale_head and piece.name == "norm.weight" else 1.0
        values.fill_(0.0 if piece.name.endswith(".bias") else gain)
        return
    # As in GPT-2, what writes to the residual stream starts smaller, so that the stream does not grow with depth.
    residual = piece.name.endswith((".out.weight", ".down.weight"))
    std = spec.init_std / math.sqrt(2 * spec.layers) if residual else spec.init_std
    (top, left), (rows, columns) = piece.offset, piece.size
    for tile_top in range(top - top % TILE_ROWS, top + rows, TILE_ROWS):
        stream = np.random.default_rng([seed, tile_top, *piece.name.encode()])
        tile = stream.standard_normal((TILE_ROWS, piece.shape[1]), dtype=np.float32)
        start, stop = max(tile_top, top), min(tile_top + TILE_ROWS, top + rows)
        drawn = tile[start - tile_top : stop - tile_top, left : left + columns] * np.float32(std)
        values[start - top : stop - top] = torch.from_numpy(drawn)
