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

from ..conf.convert import to_yaml
from ..conf.schema import Config
from ..model.errors import UserError
from ..train.data.sources import open_sources
from ..train.folder import default_run_dir
from ..train.hardware import device_type
from ..train.job import STORE_VARIABLE, check_gpus, checked_layout
from .sweep import job_dir

RESUME = "The same command goes on from the newest checkpoint, if there is one."


def run(config: Config) -> int:
    parallel = config.parallel
    on_gpus = device_type(config.train.device) == "cuda"
    replica = parallel.tp * parallel.pp
    dp = parallel.dp or max(torch.cuda.device_count() // replica if on_gpus else 1, 1)
    layout = checked_layout(config, replica * dp)
    if on_gpus:
        check_gpus(layout, layout.ranks)
    open_sources(config.data)
    config = replace(config, run=replace(config.run, dir=job_dir(config.run.dir or default_run_dir(config))))
    return _torchrun(config, layout.ranks)


def _torchrun(config: Config, ranks: int) -> int:
    # A rank that fails says why. torchrun's report of it would only bury that.
    logging.disable(logging.ERROR)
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
            if failure.exitcode < 0:
                raise UserError(f"Rank {rank} was ended by {failure.signal_name()}. {RESUME}") from error
            return failure.exitcode
        except SignalException as error:
            print(f"Stopped. {RESUME}", file=sys.stderr)
            sys.exit(128 + error.sigval)
        finally:
            os.environ.clear()
            os.environ.update(environment)
            logging.disable(logging.NOTSET)
    return 0
