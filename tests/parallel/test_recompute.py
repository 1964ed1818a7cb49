import torch
from torch.distributed._tools.mem_tracker import MemTracker

from shardline.model.spec import ModelSpec
from shardline.parallel.layout import RECOMPUTE_MODES, Layout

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
