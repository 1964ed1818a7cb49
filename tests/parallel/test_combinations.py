"""A seeded sample of all combinations of settings, in which every pair that can run at all runs at least once."""

import random
from dataclasses import replace
from functools import cache
from itertools import combinations, product

import pytest

from shardline.conf.convert import config_from
from shardline.model.errors import UserError
from shardline.parallel.layout import RECOMPUTE_MODES, STAGES_PER_RANK, Layout
from shardline.train.job import checked_layout

from ..samples import LLAMA, ROWS, SEQ_LEN
from .harness import Case
from .test_equivalence import assert_matches, for_testing

MOST_RANKS = 8
FACTORS = {
    **dict.fromkeys(("tp", "pp", "cp", "dp"), (1, 2)),
    "zero": (0, 1, 2, 3, "hybrid"),
    "schedule": tuple(STAGES_PER_RANK),
    "engine": ("torch", "deepspeed", "offload"),
    "tied": (False, True),
    "recompute": RECOMPUTE_MODES,
    "compile": (False, True),
    "optimizer": ("adamw", "muon"),
}


def ranks_of(choice):
    return choice["tp"] * choice["pp"] * choice["cp"] * choice["dp"]


def pairs_of(choice):
    """A schedule counts only with a pipeline, and zero only with ranks to shard over."""
    copies = choice["dp"] * choice["cp"]
    idle = {"schedule": choice["pp"] == 1, "zero": copies < (4 if choice["zero"] == "hybrid" else 2)}
    return set(combinations(((name, value) for name, value in choice.items() if not idle.get(name)), 2))


def is_supported(choice):
    hybrid = choice["zero"] == "hybrid"
    if choice["engine"] != "torch" and (choice["pp"] > 1 or choice["optimizer"] == "muon" or choice["zero"] == 0):
        return False
    return not hybrid or (choice["dp"] * choice["cp"] == 4 and choice["engine"] == "torch")


@cache
def passes_of(tp, pp, cp, dp):
    return for_testing(Layout(tp=tp, pp=pp, cp=cp, dp=dp)).microbatches(ROWS)


def time_of(choice):
    """Roughly, in passes of one rank. The constant favours few cases, which a greedy choice would not."""
    ranks, passes = ranks_of(choice), passes_of(choice["tp"], choice["pp"], choice["cp"], choice["dp"])
    return 20 + ranks * passes + choice["compile"] * (16 + 4 * ranks)


def sample(choices, seed):
    """Greedily, by new pairs for the time that a case takes."""
    left = [(choice, pairs_of(choice)) for choice in random.Random(seed).sample(choices, len(choices))]
    while left:
        best, covered = max(left, key=lambda each: len(each[1]) / time_of(each[0]))
        yield best
        left = [(choice, new) for choice, pairs in left if (new := pairs - covered)]


def case_of(choice):
    """Through the checks that a job starts with."""
    parallel = {name: choice[name] for name in ("tp", "pp", "cp", "dp", "schedule")}
    parallel |= {"zero": 3, "zero_ranks": 2} if choice["zero"] == "hybrid" else {"zero": choice["zero"]}
    parallel |= {"engine": "torch" if choice["engine"] == "torch" else "deepspeed"}
    parallel |= {"offload": choice["engine"] == "offload"}
    config = config_from({"parallel": parallel, "optim": {"name": choice["optimizer"]}})
    spec = replace(LLAMA, tie_embeddings=choice["tied"])
    config.model, config.data.seq_len, config.train.batch_size = spec, SEQ_LEN, ROWS
    layout = replace(for_testing(checked_layout(config, ranks_of(choice))), recompute=choice["recompute"])
    return Case(spec, layout, choice["compile"], choice["optimizer"])


def name_of(choice):
    return "-".join(f"{name}={value}" for name, value in choice.items())


ALL = [dict(zip(FACTORS, values, strict=True)) for values in product(*FACTORS.values())]
ALL = [choice for choice in ALL if ranks_of(choice) <= MOST_RANKS]
SUPPORTED = list(filter(is_supported, ALL))
SAMPLE = list(sample(SUPPORTED, seed=0))


def test_the_sample_covers_every_pair():
    covered = set().union(*map(pairs_of, SAMPLE))
    assert covered == set().union(*map(pairs_of, SUPPORTED))
    assert {(("schedule", "zero_bubble"), ("compile", True)), (("cp", 2), ("engine", "offload"))} < covered


@pytest.mark.parametrize("choice", SAMPLE, ids=name_of)
def test_a_combination_matches_the_plain_model(run_on, choice):
    assert_matches(run_on, case_of(choice))


def test_the_others_are_refused_at_the_start():
    meant = [choice for choice in ALL if choice["zero"] != "hybrid" or choice["dp"] * choice["cp"] != 2]
    for choice in random.Random(0).sample([choice for choice in meant if not is_supported(choice)], 100):
        with pytest.raises(UserError):
            case_of(choice)
