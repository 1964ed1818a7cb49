"""The timed loop around every peer. It writes metrics.jsonl with the keys that shardline uses."""

import gc
import json
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..job import Job

RANK = int(os.environ.get("RANK", 0))


class Peer(Protocol):
    """Rows have `seq_len + 1` tokens, and are this rank's share."""

    def step(self, rows: Tensor) -> float:
        """One optimizer step. Returns the loss."""
        ...

    def validate(self, rows: Tensor) -> float:
        """The mean loss over all ranks."""
        raise NotImplementedError

    def close(self) -> None:
        """Lets go of the model before the next job."""
        return


def main(build: Callable[[Job], Peer]) -> None:
    for run_dir in map(Path, sys.argv[1:]):
        job = pickle.loads((run_dir / "job.pickle").read_bytes())
        try:
            _train(job, build, run_dir)
        except Exception:
            if job.layout.ranks > 1:
                raise  # the other ranks would wait in a collective
            traceback.print_exc()  # the next settings may still fit
        torch.compiler.reset()
        gc.collect()
        if job.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _train(job: Job, build: Callable[[Job], Peer], run_dir: Path) -> None:
    torch.manual_seed(job.seed)
    rows = _read_rows(job, "train")
    batches = rows[torch.randperm(len(rows))].split(job.shape.rows)[: job.steps]
    peer = build(job)
    try:
        for step, batch in enumerate(batches, start=1):
            start = time.perf_counter()
            loss = peer.step(_share(job, batch))
            torch.get_device_module(job.device).synchronize()
            seconds = time.perf_counter() - start
            metrics = {"step": step, "loss": loss, "tokens_per_s": job.shape.tokens_per_step / seconds}
            if job.device == "cuda":
                metrics["peak_memory_bytes"] = torch.cuda.max_memory_allocated()
            if job.validate and step == job.steps:
                metrics["val_loss"] = peer.validate(_share(job, _read_rows(job, "val")))
            if job.layout.ranks - 1 == RANK:  # in a pipeline, only the last rank knows the loss
                with (run_dir / "metrics.jsonl").open("a") as file:
                    print(json.dumps(metrics), file=file)
    finally:
        peer.close()


def _read_rows(job: Job, split: str) -> Tensor:
    tokens = torch.from_numpy(np.load(job.data / f"{split}.npy"))
    return tokens.unfold(0, job.shape.seq_len + 1, job.shape.seq_len)


def _share(job: Job, rows: Tensor) -> Tensor:
    return rows[RANK % job.layout.dp :: job.layout.dp]  # no layout here combines dp with another axis


def microbatches(job: Job, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pairs of tokens and targets."""
    return [(part[:, :-1].contiguous(), part[:, 1:].contiguous()) for part in rows.split(job.peer_settings.micro_batch)]
