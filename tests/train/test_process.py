"""How a command's process ends."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, sys, threading, time, types
from shardline.train.process import ending_quickly

class Freed:
    def __del__(self, say=print): say("freed")

def load_torch():
    sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(is_initialized=lambda: "gpu" in sys.argv))
    atexit.register(print, "handler")

kept = Freed()
if "imported" in sys.argv: load_torch()
with ending_quickly():
    if "imported" not in sys.argv: load_torch()
    threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
    if "failure" in sys.argv: sys.exit(3)
"""


@pytest.mark.parametrize(
    "case, code, frees", [("success", 0, False), ("failure", 3, True), ("gpu", 0, True), ("imported", 0, True)]
)
def test_a_quick_end_loses_no_work_and_no_exit_code(case, code, frees):
    result = subprocess.run([sys.executable, "-c", PROGRAM, case], capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (code, ["thread", "handler"] + ["freed"] * frees)
