import os
import subprocess
import sys

import pytest

from shardline.train.cpu_tuning import GLIBC_TUNABLES

CHURN = """
import resource, torch
from shardline.train.cpu_tuning import keep_freed_memory
keep_freed_memory()
torch.set_num_threads(1)
x, weight = torch.ones(512, 8), torch.ones(32768, 8)
torch.nn.functional.linear(x, weight)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for _ in range(30):
    torch.nn.functional.linear(x, weight)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**16)
"""
POLICY = """
import os
from shardline.train.cpu_tuning import schedule_as_batch
os.sched_setscheduler(0, {}, os.sched_param(0))
schedule_as_batch()
print(os.sched_getscheduler(0))
"""


def printed_by(program, **environment):
    return float(subprocess.check_output([sys.executable, "-c", program], env=os.environ | environment))


def test_a_freed_tensor_makes_room_for_the_next():
    tensors_of_growth = printed_by(CHURN, GLIBC_TUNABLES=GLIBC_TUNABLES)
    assert tensors_of_growth < 3


@pytest.mark.parametrize("given, expected", [(os.SCHED_OTHER, os.SCHED_BATCH), (os.SCHED_IDLE, os.SCHED_IDLE)])
def test_only_the_ordinary_scheduling_policy_is_replaced(given, expected):
    assert printed_by(POLICY.format(given)) == expected
