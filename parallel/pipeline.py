"""Runs microbatches through the stages of this rank, on a schedule from torch.distributed.pipelining."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from ..model.batch import Batch
from ..model.transformer import Flow, Transformer
from .data import add_and_reduce, before_backward, free_gathered_weights
from .deferral import Product, defer_products
from .layout import LOOPING, Layout, split_heads
from .masters import round_masters
from .mesh import Mesh
from .shards import Shard

SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
}


class _MicrobatchRunner(nn.Module):
    """Runs a stage on one microbatch after another. A schedule takes them in order, but could only hand out slices.

    It also hides FSDP from the schedule, which would put off every reduction to the end of the step.
    """

    def __init__(self, stage: Transformer, layout: Layout) -> None:
        super().__init__()
        self.stage = stage
        self.waiting: deque[Batch] = deque()
        self.zero = layout.zero
        self.deferring = layout.defers_weight_gradients
        self.in_last_backward = False
        self.products: list[Product] = []
        if self.deferring:
            defer_products(stage, self.products.append, layout.tp)

    def forward(self, *flow: Tensor) -> Any:
        output = self.stage(self.waiting.popleft(), *() if self.stage.embedding else flow)
        if self.stage.head and not self.stage.blocks:
            # It reads no memory and no biases. torch 2.11 insists on gradients for them, and these are zeros.
            output = sum((part[:0].sum() for part in flow[1:]), output)
        # What only passes through is a buffer of the schedule's, on which hooks would pile up.
        parts = [output] if self.stage.head else [part.clone() if part.is_leaf else part for part in output]
        for part in parts:
            part.register_hook(partial(self._before_backward, not self.waiting))
        return output if self.stage.head else tuple(parts)

    def _before_backward(self, last: bool, _gradient: Tensor) -> None:
        self.in_last_backward = last
        before_backward(self.stage, self.zero, last, whole=not self.deferring)

    def second_half(self) -> Callable[[], None]:
        """Of the backward pass that has just run."""
        products, self.products[:] = list(self.products), []
        return partial(add_and_reduce, self.stage, products, self.zero, self.in_last_backward)


class Pipeline:
    def __init__(
        self,
        stages: dict[int, Transformer],
        mesh: Mesh,
        layout: Layout,
        dtype: torch.dtype,
        shards: Sequence[Shard],
    ) -> None:
        """`stages` are by their place in the pipeline."""
        self.stages = stages
        self.shards = shards
        self.mesh = mesh
        self.layout = layout
        self.dtype = dtype
        self.runners = {index: _MicrobatchRunner(stage, layout) for index, stage in stages.items()}
        self.schedule = None

    def forward_backward(self, microbatches: Sequence[Batch]) -> Tensor:
        """The summed loss, or zero on a rank without the last stage. Every call must make rounds of one size."""
        round_masters(self.shards)
        for runner in self.runners.values():
            runner.waiting = deque(microbatches)
        losses: list[Tensor] = []
        if self.layout.pp == 1:
            for _ in microbatches:
                losses.append(self.runners[0]())
                losses[-1].backward()
            return self._total(losses)
        # A schedule insists on an input and a target. Ours are in the microbatches, so this stands in.
        blank = torch.zeros(self.layout.microbatches_per_round(len(microbatches)))
        self.schedule = self.schedule or self._make_schedule(microbatches[0], len(blank))
        for _ in range(len(microbatches) // len(blank)):
            inputs, found = (blank,) if 0 in self.stages else (), []
            self.schedule.step(*inputs, target=blank, losses=found, return_outputs=False)
            losses += found
        return self._total(losses)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """For calls of `forward`: no gradients, no dropout, and no compilation, which they are too few to repay."""
        round_masters(self.shards)
        for stage in self.stages.values():
            stage.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
        for stage in self.stages.values():
            stage.train()
            free_gathered_weights(stage)

    def forward(self, batch: Batch) -> Tensor | None:
        """The head's result, on the rank that has it. With no backward pass to interleave, a batch simply flows on."""
        group = self.mesh.pp
        for index, stage in self.stages.items():
            flow = () if stage.embedding else self._empty_flow(batch, self.mesh.device)
            for part in flow:
                dist.recv(part, group=group, group_src=(index - 1) % group.size())
            output = stage(batch, *flow)
            if stage.head:
                return output
            for part in output:
                dist.send(part, group=group, group_dst=(index + 1) % group.size())
        return None

    def _empty_flow(self, batch: Batch, device: torch.device | str) -> Flow:
        stage, tp = next(iter(self.stages.values())), self.mesh.tp
        spec, sides = stage.spec, [each for each in (batch, batch.source) if each]
        shapes: list[tuple[int, ...]] = [(len(stage.own_tokens(each.tokens)) // tp.size(), spec.dim) for each in sides]
        if spec.positions == "relative":
            shapes.append((len(sides), len(split_heads(spec, tp.size())[tp.rank()][0]), 2 * spec.relative_distance + 1))
        return tuple(torch.empty(shape, dtype=self.dtype, device=device) for shape in shapes)

    def _total(self, losses: list[Tensor]) -> Tensor:
        if not losses:
            return torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        return torch.stack([loss.detach() for loss in losses]).double().sum()

    def _make_schedule(self, example: Batch, microbatches: int) -> Any:
        # Without these examples a schedule finds the shapes by a trial pass, which would add to the head's gradient.
        flow = tuple(part.requires_grad_() for part in self._empty_flow(example, "meta"))
        loss = torch.zeros((), requires_grad=True)
        stages = [
            pipelining.PipelineStage(
                self.runners[index],
                index,
                self.layout.stages,
                self.mesh.device,
                input_args=(torch.zeros(1),) if stage.embedding else flow,
                output_args=(loss,) if stage.head else flow,
                group=self.mesh.pp,
                dw_builder=self.runners[index].second_half if self.layout.defers_weight_gradients else None,
            )
            for index, stage in self.stages.items()
        ]
        name = self.layout.schedule
        return SCHEDULES[name](
            stages if name in LOOPING else stages[0], microbatches, loss_fn=lambda loss, _: loss, scale_grads=False
        )
