"""The first rank of a large layout on one GPU, with torch's fake process group in place of the other ranks.

python -m bench.one_rank model=llama3_8b parallel.dp=8 data.seq_len=8192 train.batch_size=16

The optimizer is AdamW. Memory is real. Nothing is communicated, so the speed is an upper bound.
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardline.conf.entry import run_command
from shardline.conf.schema import Config
from shardline.model.batch import Batch
from shardline.parallel.memory import estimate_memory
from shardline.parallel.mesh import Mesh
from shardline.parallel.parallelize import parallelize
from shardline.train import hardware
from shardline.train.data.loader import Microbatches
from shardline.train.job import checked_layout, make_job
from shardline.train.optim.adamw import AdamW

STEPS = 4


def measure(config: Config) -> None:
    device = torch.device(hardware.device_type(config.train.device), 0)
    ranks = config.parallel.tp * config.parallel.pp * (config.parallel.dp or 1)
    job = make_job(config, checked_layout(config, ranks), hardware.inspect(device, 1), tokenizer_size=1)
    spec, layout, train, seq_len = job.config.model, job.layout, job.config.train, config.data.seq_len
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    mesh = Mesh(layout, device)
    model = parallelize(spec, layout, mesh, seq_len=seq_len, precision=train.precision, compile=train.compile)
    for _, values in model.weights():
        values.normal_(std=0.02)
    optimizer = AdamW(model.shards, config.optim)
    text = torch.randint(spec.vocab_size, (layout.microbatches(train.batch_size), 2, layout.micro_batch_size, seq_len))
    microbatches = Microbatches.of([Batch.of(*pair) for pair in text], device)

    seconds = []
    for step in range(STEPS):
        start = time.perf_counter()
        model.pipeline.forward_backward(microbatches.batches)
        for shard in model.shards:
            shard.gradient.zero_()  # a fake reduction leaves whatever was in its buffer
        optimizer.step(lr=0.0, gradient_scale=1.0, updates=step)
        for shard in model.shards:
            shard.parameter.grad = None
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - start)

    per_gpu = train.batch_size * seq_len / ranks / statistics.median(seconds[1:])
    estimate = estimate_memory(spec, layout, seq_len, train.batch_size, model.dtype.itemsize)
    print(layout)
    print(f"peak {hardware.peak_memory(device) / 2**30:.1f} GiB (estimated {estimate / 2**30:.1f})")
    mfu = per_gpu * spec.flops_per_token(seq_len) / hardware.peak_flops(device, model.dtype)
    print(f"without communication: {per_gpu:,.0f} tokens/s per GPU, MFU {mfu:.1%}")


if __name__ == "__main__":
    run_command(measure)
