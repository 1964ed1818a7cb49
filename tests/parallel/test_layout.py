import random
from itertools import combinations_with_replacement, pairwise, product

import pytest
import torch

from shardline.model.parameters import map_parameters
from shardline.model.spec import ModelSpec
from shardline.model.transformer import Transformer
from shardline.parallel.layout import Layout, split_heads, split_layers

from ..samples import LLAMA
from .harness import Case, build_engine, microbatches


@pytest.mark.parametrize("seed", range(30))
def test_no_split_has_a_cheaper_costliest_stage(seed):
    rng = random.Random(seed)
    spec = ModelSpec(layers=rng.randint(1, 12), vocab_size=rng.choice([100, 2000, 9000, 50_000]))
    stages = rng.randint(1, min(spec.layers + 1, 5))

    def costliest(counts):
        costs = [count * spec.block_flops(256) for count in counts]
        return max([*costs[:-1], costs[-1] + spec.head_flops])

    split = split_layers(spec, 256, stages)
    assert [layer for layers in split for layer in layers] == list(range(spec.layers))
    assert all(split[:-1])
    cuts = combinations_with_replacement(range(spec.layers + 1), stages - 1)
    best = min(costliest([stop - start for start, stop in pairwise((0, *cut, spec.layers))]) for cut in cuts)
    assert costliest([len(layers) for layers in split]) == best


@pytest.mark.parametrize("microbatches, per_round", [(8, 8), (64, 64), (512, 64), (200, 100), (131, 131)])
def test_a_large_step_runs_in_rounds(microbatches, per_round):
    assert Layout(pp=4).microbatches_per_round(microbatches) == per_round


@pytest.mark.parametrize("kv_heads, group", list(product(range(1, 7), range(1, 6))))
def test_every_query_head_is_on_one_rank_with_its_kv_head(kv_heads, group):
    spec = ModelSpec(heads=kv_heads * group, kv_heads=kv_heads, head_dim=2)
    for tp in range(1, spec.heads + 1):
        split = split_heads(spec, tp)
        assert len(split) == tp
        assert [head for queries, _ in split for head in queries] == list(range(spec.heads))
        for queries, keys in split:
            assert queries and {head // group for head in queries} == set(keys)


def stored_entries(device, case):
    return sum(shard.weight.untyped_storage().nbytes() // 4 for shard in build_engine(device, case).model.shards)


def test_each_rank_stores_only_its_part(ranks):
    spec = ModelSpec(dim=64, layers=4, vocab_size=512)
    stored = ranks.run(8, "cpu", stored_entries, Case(spec, Layout(tp=2, pp=2, dp=2)))
    assert stored == pytest.approx([spec.parameter_count / 8] * 8, rel=0.01)


def count_reductions(device, case):
    engine = build_engine(device, case)
    with torch.profiler.profile() as profile:
        engine.step(microbatches(engine, case, 0), 1e-3, 0)
    return sum(event.name.startswith("FSDP::post_backward_reduce") for event in profile.events())


@pytest.mark.parametrize("pp", [1, 2])
@pytest.mark.parametrize("zero, per_step", [(0, 1), (1, 1), (2, 4)])
def test_gradients_are_reduced_once_a_step_below_zero_2(ranks, pp, zero, per_step):
    layout = Layout(pp=pp, dp=2, zero=zero, unit_entries=0)
    units = LLAMA.layers + 3  # and the embedding, the norm and the head
    assert sum(ranks.run(layout.ranks, "cpu", count_reductions, Case(LLAMA, layout))) == 2 * units * per_step


def test_logical_names_are_those_of_the_checkpoint_format():
    with torch.device("meta"):
        pieces = map_parameters(Transformer(LLAMA, range(2, 3)))
    in_block = "attention_norm attention.q attention.k attention.v attention.out ffn_norm ffn.gate ffn.up ffn.down"
    expected = ["embedding", *(f"blocks.2.{name}" for name in in_block.split()), "norm", "head"]
    assert [piece.name for stored in pieces.values() for piece in stored] == [f"{name}.weight" for name in expected]
