"""transformers + accelerate: DDP and autocast, with or without Liger's kernels."""

from contextlib import nullcontext

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor

from ..job import MAX_GRAD_NORM, Job
from .huggingface import CausalLM, build_optimizers, build_schedule
from .loop import Peer, main, microbatches


class AcceleratePeer(Peer):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.accelerator = Accelerator(
            cpu=job.device == "cpu",
            mixed_precision="bf16" if job.precision == "bf16" else "no",
            kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)],
        )
        model = CausalLM(job)
        optimizers = build_optimizers(model, job)
        self.schedules = [build_schedule(optimizer, job) for optimizer in optimizers]
        self.model, *self.optimizers = self.accelerator.prepare(model, *optimizers)

    def step(self, rows: Tensor) -> float:
        parts = microbatches(self.job, rows.to(self.accelerator.device))
        losses = []
        for part in parts:
            with nullcontext() if part is parts[-1] else self.accelerator.no_sync(self.model):
                loss = self.model(*part) / len(parts)
                self.accelerator.backward(loss)
            losses.append(loss.detach())
        self.accelerator.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return torch.stack(losses).sum().item()

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")  # one short pass does not repay a compilation
    def validate(self, rows: Tensor) -> float:
        rows = rows.to(self.accelerator.device)
        total = sum(self.model(tokens, targets) * len(tokens) for tokens, targets in microbatches(self.job, rows))
        sums = self.accelerator.reduce(torch.tensor([total, len(rows)], device=rows.device), "sum")
        return (sums[0] / sums[1]).item()

    def close(self) -> None:
        self.accelerator.free_memory()


if __name__ == "__main__":
    main(AcceleratePeer)
