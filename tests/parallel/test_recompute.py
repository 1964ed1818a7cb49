import pytest
import torch
from torch.distributed._tools.mem_tracker import MemTracker

from shardline.model.spec import ModelSpec
from shardline.parallel.activations import Activations
from shardline.parallel.layout import RECOMPUTE_MODES, Layout
from shardline.parallel.workload import Workload

from ..samples import SEQ_LEN
from .harness import Case, build_engine, microbatches


def memory_held_for_backward(device, recompute):
    case = Case(ModelSpec(layers=2, vocab_size=257), Layout(micro_batch_size=8, recompute=recompute))
    engine = build_engine(device, case)
    with MemTracker() as tracker:
        features = engine.model.pipeline.stages[0].features(microbatches(engine, case, 0).batches[0])[0]
        held = tracker.get_tracker_snapshot()[torch.device("cpu")]["Total"]
    del features
    return held


def test_each_mode_holds_less_than_the_one_before(ranks):
    none, selective, full = (ranks.run(1, "cpu", memory_held_for_backward, mode)[0] for mode in RECOMPUTE_MODES)
    assert selective < 0.7 * none
    assert full < 0.4 * selective


def bytes_saved(device, tp, recompute, qk_norm):
    """What a compiled block keeps beside its weights, and the planner's count of that."""
    spec = ModelSpec(dim=128, layers=1, heads=4, kv_heads=2, ffn_dim=256, vocab_size=257, qk_norm=qk_norm)
    case = Case(spec, Layout(tp=tp, recompute=recompute), compile=True)
    engine, outputs = build_engine(device, case), []
    stage = engine.model.pipeline.stages[0]
    stage.blocks["0"].register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    stage.features(microbatches(engine, case, 0).batches[0])
    sizes = {
        each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in outputs[0].grad_fn.saved_tensors
    }
    weights = {weight.data_ptr() for weight in stage.parameters()}
    predicted = Activations(Workload(spec, SEQ_LEN, 1, "fp32", "cpu"), case.layout, 0, (1,), (1,)).block
    return sum(size for address, size in sizes.items() if address not in weights), predicted


@pytest.mark.parametrize(
    "tp, recompute, qk_norm", [(1, "none", False), (1, "none", True), (2, "none", False), (2, "selective", False)]
)
def test_a_compiled_block_keeps_only_what_the_planner_counts(ranks, tp, recompute, qk_norm):
    for saved, predicted in ranks.run(tp, "cpu", bytes_saved, tp, recompute, qk_norm):
        assert saved == pytest.approx(predicted, rel=0.08)  # the rest is the rotary table, which all blocks share
