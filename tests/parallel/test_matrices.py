from unittest import mock

import numpy as np
import pytest
import torch

from shardline.model.parameters import place
from shardline.parallel import matrices
from shardline.parallel.layout import Layout

from ..samples import LLAMA
from .harness import Case, assemble, build_engine, microbatches, snapshot


def flip_gradients(device, case, round_entries):
    with mock.patch.dict(matrices.MUON_ROUND_ENTRIES, {device.type: round_entries}):
        engine = build_engine(device, case)
    engine.compute_gradients(microbatches(engine, case, 0))
    gradients = snapshot(each for shard in engine.model.shards for each in place(shard.pieces, shard.gradient))
    seen = []

    def flip(batch):
        seen.append(len(batch))
        return batch.flip(1, 2)

    flipped = engine.optimizers[0].exchange.transform_gradients(flip, torch.float32)
    return gradients, snapshot((piece, values) for _, piece, values in flipped), sum(seen)


@pytest.mark.parametrize("round_entries", [1, 4000])
@pytest.mark.parametrize("zero", [0, 1])
def test_each_matrix_is_transformed_whole_and_once(run_on, zero, round_entries):
    results = run_on(4, flip_gradients, Case(LLAMA, Layout(tp=2, dp=2, zero=zero), optimizer="muon"), round_entries)
    gradients, flipped = (assemble(each for result in results for each in result[index]) for index in (0, 1))
    assert sorted(count for *_, count in results) == [5, 5, 5, 6]
    assert len(flipped) == 7 * LLAMA.layers
    for name, values in flipped.items():
        np.testing.assert_array_equal(values, np.flip(gradients[name]))
