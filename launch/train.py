"""`shardline train`: check what can be checked here, then start the ranks with torchrun."""

import logging
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from ..conf.entry import to_yaml
from ..conf.schema import Config
from ..train.data.sources import open_sources
from ..train.hardware import device_type
from ..train.job import STORE_VARIABLE, check_gpus, default_run_dir, degrees
from .sweep import job_dir


def run(config: Config) -> None:
    parallel = config.parallel
    on_gpus = device_type(config.train.device) == "cuda"
    replica = parallel.tp * parallel.pp
    dp = parallel.dp or max(torch.cuda.device_count() // replica if on_gpus else 1, 1)
    layout = degrees(config, replica * dp)
    if on_gpus:
        check_gpus(layout, layout.ranks)
    open_sources(config.data)
    config = replace(config, run=replace(config.run, dir=job_dir(config.run.dir or default_run_dir(config))))
    _torchrun(config, layout.ranks)


def _torchrun(config: Config, ranks: int) -> None:
    # A rank that fails says why. torchrun's report of it would only bury that.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    environment = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="shardline-") as folder:
        Path(folder, "job.yaml").write_text(to_yaml(config), encoding="utf-8")
        os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // ranks, 1)))
        os.environ[STORE_VARIABLE] = f"{folder}/ranks"
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        os.environ["PYTHONSAFEPATH"] = "1"  # or a user's own tokenizers.py or random.py would shadow the real one
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agents"]
        options = [f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1", f"--log-dir={folder}/logs", *rendezvous]
        try:
            torchrun.run(torchrun.parse_args([*options, "-m", "shardline.train", "-cd", folder, "-cn", "job"]))
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            sys.exit(failure.exitcode if failure.exitcode > 0 else f"error: rank {rank} got {failure.signal_name()}.")
        except SignalException as error:
            sys.exit(128 + error.sigval)
        finally:
            os.environ.clear()
            os.environ.update(environment)
