"""Worker processes that stay alive between tests, because starting one costs more than most cases do."""

import gc
import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait

import psutil
import torch
import torch.distributed as dist

from shardline.train.cpu_tuning import schedule_as_batch

TIMEOUT_SECONDS = 400
# A gloo group polls for as long as anything refers to it, and some caches never let go. Hundreds would fill the cores.
MOST_THREADS = 60


def _reset_deepspeed():
    """It keeps its last process groups, and numbers things from counts that must be the same on all ranks."""
    if deepspeed := sys.modules.get("deepspeed"):
        deepspeed.comm.comm.cdb = deepspeed.utils.groups.mpu = deepspeed.utils.groups._WORLD_GROUP = None
        deepspeed.zero.Init.param_id = 0
        deepspeed.runtime.zero.parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__ = ([0],)


def _serve(connection, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    schedule_as_batch()
    gc.freeze()  # so that collecting after each case is quick
    for store, ranks, device_type, function, args in iter(connection.recv, None):
        try:
            device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")
            if device_type == "cuda":
                torch.cuda.set_device(device)
            backend = "nccl" if device_type == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
            result = function(device, *args)
            if dist.is_initialized():
                dist.barrier()
                dist.destroy_process_group()
            torch.compiler.reset()
            _reset_deepspeed()
            gc.collect()
            connection.send((result, None))
        except BaseException:
            connection.send((None, traceback.format_exc()))


class Ranks:
    def __init__(self):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["shardline.train.rank", "torch._inductor.compile_fx", "matplotlib.figure"])
        self.workers = []

    def run(self, ranks, device_type, function, *args):
        """Each rank's result of `function(device, *args)`."""
        if self.workers and psutil.Process(self.workers[0][0].pid).num_threads() > MOST_THREADS:
            self.close()
        while len(self.workers) < ranks:
            ours, theirs = self.context.Pipe()
            process = self.context.Process(target=_serve, args=(theirs, len(self.workers)))
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        connections = [connection for _, connection in self.workers[:ranks]]
        results = {}
        with tempfile.TemporaryDirectory() as folder:
            try:
                for connection in connections:
                    connection.send((f"{folder}/store", ranks, device_type, function, args))
                while waiting := [connection for connection in connections if connection not in results]:
                    ready = wait(waiting, TIMEOUT_SECONDS)
                    assert ready, "the ranks hang"
                    results[ready[0]], error = ready[0].recv()
                    assert not error, f"rank {connections.index(ready[0])} failed:\n{error}"
            except BaseException:
                self.close()  # the others may be stuck in a collective
                raise
        return [results[connection] for connection in connections]

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers.clear()
