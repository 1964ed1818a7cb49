import os

import pytest
import torch

from .ranks import Ranks

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")
torch.set_num_threads(1)  # the models are tiny, and the cores are needed for the ranks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request):
    return request.param


@pytest.fixture
def run_on(ranks, device_type):
    """Runs a function on that many ranks: over gloo, and again over NCCL where there are enough GPUs."""

    def run(count, function, *args):
        if device_type == "cuda" and torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPUs")
        return ranks.run(count, device_type, function, *args)

    return run
