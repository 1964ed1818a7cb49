"""DeepSpeed ZeRO-1, its fastest stage that keeps fp32 master weights, on a compiled transformers model."""

import deepspeed
import torch
from torch import Tensor

from ..job import MAX_GRAD_NORM, Job
from .huggingface import CausalLM, build_optimizers, build_schedule
from .loop import Peer, main, microbatches


class DeepSpeedPeer(Peer):
    def __init__(self, job: Job) -> None:
        self.job = job
        deepspeed.init_distributed("nccl" if job.device == "cuda" else "gloo")
        model = CausalLM(job)
        [optimizer] = build_optimizers(model, job)
        config = {
            "train_batch_size": job.shape.rows,
            "train_micro_batch_size_per_gpu": job.peer_settings.micro_batch,
            "gradient_clipping": MAX_GRAD_NORM,
            "bf16": {"enabled": job.precision == "bf16"},
            # Its buckets default to 5e8 elements, all allocated, however small the model.
            "zero_optimization": {"stage": 1, "reduce_bucket_size": min(model.model.num_parameters(), 500_000_000)},
        }
        self.engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, lr_scheduler=build_schedule(optimizer, job), config=config
        )

    def step(self, rows: Tensor) -> float:
        losses = []
        for part in microbatches(self.job, rows.to(self.job.device)):
            loss = self.engine(*part)
            self.engine.backward(loss)
            self.engine.step()  # updates after the last microbatch only
            losses.append(loss.detach())
        return torch.stack(losses).mean().item()

    def close(self) -> None:
        self.engine.destroy()


if __name__ == "__main__":
    main(DeepSpeedPeer)
