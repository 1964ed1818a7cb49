import random
from itertools import combinations_with_replacement, pairwise, product

import pytest
import torch

from shardline.model.parameters import flat_boxes, map_parameters, place
from shardline.model.spec import ModelSpec
from shardline.model.transformer import Transformer
from shardline.parallel.layout import Layout, context_heads, split_heads
from shardline.parallel.stages import split_layers
from shardline.parallel.workload import Workload
from shardline.train.data.loader import Microbatches

from ..samples import GPT2, LLAMA, TIED, batch_for, relative_error
from .harness import Case, build_engine, microbatches

ATTENTION_BACKWARD = "shardline::cpu_attention_backward"


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("precision, block_cost", [("fp32", 1), ("bf16", 1.2)])
def test_no_split_has_a_cheaper_costliest_stage(seed, precision, block_cost):
    rng = random.Random(seed)
    spec = ModelSpec(layers=rng.randint(1, 12), vocab_size=rng.choice([100, 2000, 9000, 50_000]))
    work = Workload(spec, 256, 1, precision)
    stages = rng.randint(1, min(spec.layers + 1, 5))

    def costliest(counts):
        costs = [count * round(block_cost * work.block_flops(work.stacks[0])) for count in counts]
        return max([*costs[:-1], costs[-1] + work.head_flops])

    split = split_layers(work, Layout(pp=stages))
    assert [layer for layers in split for layer in layers] == list(range(spec.layers))
    assert all(split[:-1])
    cuts = combinations_with_replacement(range(spec.layers + 1), stages - 1)
    best = min(costliest([stop - start for start, stop in pairwise((0, *cut, spec.layers))]) for cut in cuts)
    assert costliest([len(layers) for layers in split]) == best


def test_a_rank_with_several_stages_is_spared_what_its_head_costs():
    spec = ModelSpec(dim=512, layers=12, heads=8, kv_heads=2, ffn_dim=1408, vocab_size=49152)  # as costly as 8 blocks
    assert list(map(len, split_layers(Workload(spec, 512, 1, "fp32"), Layout(pp=2, schedule="interleaved")))) == [
        5,
        2,
        5,
        0,
    ]


@pytest.mark.parametrize("kv_heads, group, cp", list(product(range(1, 5), range(1, 7), range(1, 7))))
def test_context_ranks_pair_each_query_head_with_a_copy_of_its_kv_head(kv_heads, group, cp):
    queries, keys = context_heads(kv_heads * group, kv_heads, cp)
    per_key = queries // keys
    assert (queries - 1) * cp < kv_heads * group <= queries * cp
    assert queries % keys == 0 and group % per_key == 0


@pytest.mark.parametrize("seed", range(20))
def test_any_flat_partition_of_a_stored_tensor_holds_each_logical_entry_once(seed):
    rng, model = random.Random(seed), Transformer(GPT2, range(1))
    for name, pieces in map_parameters(model).items():
        stored = torch.arange(model.get_parameter(name).numel()).view(model.get_parameter(name).shape)
        found = {piece.name: torch.zeros(piece.shape, dtype=stored.dtype) for piece in pieces}
        for first, stop in pairwise(sorted([0, *rng.choices(range(stored.numel()), k=4), stored.numel() + 3])):
            for part, shape, inside in flat_boxes(pieces, tuple(stored.shape), first, stop - first):
                for piece, values in place(inside, stored.flatten()[first:stop][part].view(shape)):
                    piece.in_logical(found[piece.name]).add_(values)
        assert all(torch.equal(found[piece.name], values) for piece, values in place(pieces, stored))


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


@pytest.mark.parametrize("pp, schedule", [(1, "1f1b"), (2, "1f1b"), (2, "zero_bubble")])
@pytest.mark.parametrize("zero, per_step", [(0, 1), (1, 1), (2, 4)])
def test_gradients_are_reduced_once_a_step_below_zero_2(ranks, pp, schedule, zero, per_step):
    layout = Layout(pp=pp, dp=2, zero=zero, schedule=schedule, unit_entries=0)
    units = LLAMA.layers + 3  # and the embedding, the norm and the head
    # The last stage runs one backward pass ahead of its matrices' gradients, and the norm's two go together.
    merged = schedule == "zero_bubble" and zero == 2
    assert sum(ranks.run(layout.ranks, "cpu", count_reductions, Case(LLAMA, layout))) == 2 * (units * per_step - merged)


def count_matmuls(device, case):
    engine = build_engine(device, case)
    engine.step(microbatches(engine, case, 0), 1e-3, 0)
    with torch.profiler.profile() as profile:
        engine.step(microbatches(engine, case, 1), 1e-3, 1)
    names = [event.name for event in profile.events()]
    return sum(name in ("aten::mm", "aten::addmm", "aten::addmm_") for name in names), names.count(ATTENTION_BACKWARD)


@pytest.mark.parametrize("compile", [False, True])
def test_zero_bubble_computes_nothing_twice(ranks, compile):
    plain, split = (
        ranks.run(2, "cpu", count_matmuls, Case(TIED, Layout(pp=2, schedule=schedule, micro_batch_size=2), compile))
        for schedule in ("1f1b", "zero_bubble")
    )
    assert split == plain and all(map(all, plain))


def gradients_with_other_shapes_in_a_step(device, compile):
    engine = build_engine(device, Case(LLAMA, Layout(), compile, precision="bf16"))
    engine.compute_gradients(Microbatches.of([batch_for(LLAMA, 0, rows) for rows in (slice(1), slice(1, 3))], device))
    return torch.cat([shard.gradient.flatten() for shard in engine.model.shards]).cpu()


def test_a_bf16_block_can_be_compiled_again_within_a_step(run_on):
    [compiled], [eager] = (run_on(1, gradients_with_other_shapes_in_a_step, compile) for compile in (True, False))
    assert relative_error(compiled, eager) < 0.02


def test_logical_names_are_those_of_the_checkpoint_format():
    with torch.device("meta"):
        pieces = map_parameters(Transformer(LLAMA, range(2, 3)))
    in_block = "attention_norm attention.q attention.k attention.v attention.out ffn_norm ffn.gate ffn.up ffn.down"
    expected = ["embedding", *(f"blocks.2.{name}" for name in in_block.split()), "norm", "head"]
    assert [piece.name for stored in pieces.values() for piece in stored] == [f"{name}.weight" for name in expected]
