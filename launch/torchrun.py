"""Starts the ranks of a job on this machine, and stays until the last has gone."""

import logging
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from ..conf.convert import to_yaml
from ..conf.schema import Config
from ..model.errors import UserError
from ..parallel.layout import Layout
from ..train.cpu_tuning import GLIBC_TUNABLES
from ..train.hardware import device_type
from ..train.job import check_gpus, checked_layout, degrees, less_memory
from ..train.launcher import STORE_VARIABLE
from ..train.process import STOP_SIGNALS, catching_stop_signals, exit_code


def ranks_for(config: Config) -> int:
    return degrees(config, torch.cuda.device_count() if device_type(config.train.device) == "cuda" else 1).ranks


def start_ranks(module: str, config: Config, ranks: int) -> int:
    """Returns the job's exit code. If a signal stopped it, this process exits too, and so ends a sweep."""
    layout = checked_layout(config, ranks)
    if device_type(config.train.device) == "cuda":
        check_gpus(layout, ranks)
    # torchrun would pass a signal on too, but kill the ranks 30 seconds later, even in the middle of their save.
    with catching_stop_signals(then=_pass_on) as signals:
        codes = _torchrun(module, config, ranks)
    signals += [number for number in STOP_SIGNALS if exit_code(number) in codes.values()]
    _explain_deaths(codes, signals, layout)
    if signals:
        sys.exit(1 if 1 in codes.values() else exit_code(signals[0]))  # 1: the save has failed
    return max(codes.values(), default=0)


def _explain_deaths(codes: dict[int, int], stop_signals: list[int], layout: Layout) -> None:
    """A rank that exits has said why. One that is killed has not."""
    # Once a rank has ended, torchrun ends the others by SIGTERM. That is a cause only where there is no other.
    expected = {*stop_signals, signal.SIGTERM} if stop_signals or set(codes.values()) != {-signal.SIGTERM} else set()
    for rank, code in codes.items():
        if code < 0 and -code not in expected:
            memory = f" If the machine ran out of memory: {less_memory(layout)}" if -code == signal.SIGKILL else ""
            raise UserError(
                f"Rank {rank} was ended by {signal.Signals(-code).name}. The same command goes on from the newest "
                f"checkpoint, if there is one.{memory}"
            )


def _pass_on(number: int) -> None:
    ranks = psutil.Process().children()
    if not ranks:
        sys.exit(exit_code(number))
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def _torchrun(module: str, config: Config, ranks: int) -> dict[int, int]:
    """The exit codes of the ranks that failed."""
    # A rank that fails says why. torchrun's report of it would only bury that.
    logging.disable(logging.ERROR)
    environment = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="shardline-") as folder:
        Path(folder, "job.yaml").write_text(to_yaml(config), encoding="utf-8")
        os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // ranks, 1)))
        if device_type(config.train.device) == "cpu":
            os.environ.setdefault("GLIBC_TUNABLES", GLIBC_TUNABLES)
        os.environ[STORE_VARIABLE] = f"{folder}/ranks"
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        os.environ["PYTHONSAFEPATH"] = "1"  # or a user's own tokenizers.py or random.py would shadow the real one
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agents"]
        options = [f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1", f"--log-dir={folder}/logs", *rendezvous]
        options += ["--signals-to-handle="]
        try:
            torchrun.run(torchrun.parse_args([*options, "-m", module, "-cd", folder, "-cn", "job"]))
        except ChildFailedError as error:
            # A rank that died much later was killed by torchrun, because it hung.
            first = min(failure.timestamp for failure in error.failures.values())
            return {rank: each.exitcode for rank, each in error.failures.items() if each.timestamp < first + 20}
        finally:
            os.environ.clear()
            os.environ.update(environment)
            logging.disable(logging.NOTSET)
    return {}
