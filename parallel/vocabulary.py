"""The embedding and the head, each split by vocabulary over a `group` of ranks (of which there may be one).

Those are the tensor-parallel ranks, or all of a stage's. In that case its `copies` have other tokens, and swap them.

Their gradients are the largest tensors in a model, so both add theirs straight into an fp32 `weight.grad`. Autograd
would make a whole new one for every microbatch. With `through_autograd`, for an engine that relies on autograd's
hooks, they are added into that of a stand-in, and handed on from there.
"""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..model.batch import NO_TARGET
from ..model.spec import ModelSpec
from ..model.transformer import Head
from .collectives import all_gather, reduce_scatter
from .gradients import Learn, add_weight_gradient, gradient_of, input_gradient
from .workload import loss_chunk_tokens

EAGER_LOGITS = 2**18  # at a time: without the compiler, each operation makes an fp32 copy


def _learner(weight: Tensor, through_autograd: bool) -> Tensor:
    """The tensor whose `.grad` is written."""
    return weight.new_empty(()).expand(weight.shape) if through_autograd else weight


def _locate(ids: Tensor, weight: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """Each id's row in this rank's `weight` (any row, if another rank has it), and whether this rank has it."""
    rows = ids - group.rank() * len(weight)
    inside = rows.clamp(0, len(weight) - 1)
    return inside, (inside == rows)[:, None]


def _of_all(ids: Tensor, copies: ProcessGroup | None) -> Tensor:
    return all_gather(ids, copies) if copies else ids


class ShardedEmbedding(nn.Module):
    """From all tokens to the vectors of this rank's share of them.

    If it `waits`, it keeps just the gradients of the rows that were read. The whole table's is then made only in a
    step's last backward pass, when the activations have gone.
    """

    def __init__(self, weight: nn.Parameter, group: ProcessGroup, copies: ProcessGroup | None) -> None:
        super().__init__()
        self.weight = weight
        self.dtype = torch.float32  # of its result. Few rows are read, so the table itself need not be rounded
        self.group, self.copies = group, copies
        self.through_autograd = False
        self.waits, self.in_last_backward = False, True
        self._waiting: list[tuple[Tensor, Tensor]] = []

    def forward(self, tokens: Tensor) -> Tensor:
        return cast(Tensor, _Embed.apply(self.weight, _of_all(tokens, self.copies), self))

    def learn(self, learner: Tensor, rows: Tensor, gradients: Tensor) -> None:
        self._waiting.append((rows, gradients))
        if self.in_last_backward or not self.waits:
            for read, values in self._waiting:
                gradient_of(learner).index_add_(0, read, values.float())
            self._waiting.clear()


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, table: ShardedEmbedding) -> Tensor:
        ctx.table, ctx.learner = table, _learner(weight, table.through_autograd)
        ctx.rows, ctx.mine = _locate(tokens, weight, table.group)
        return reduce_scatter(weight.index_select(0, ctx.rows).to(table.dtype).mul_(ctx.mine), table.group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None, None]:
        ctx.table.learn(ctx.learner, ctx.rows, all_gather(grads[0], ctx.table.group) * ctx.mine)
        return ctx.learner.grad if ctx.table.through_autograd else None, None, None


def _exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite each row with exp(row - shift), for a shift that avoids overflow. Returns the shifts and new sums."""
    if not torch.compiler.is_compiling() and len(logits) > (rows := math.ceil(EAGER_LOGITS / logits.shape[1])):
        shifts, sums = zip(*map(_exponentiate, logits.split(rows)), strict=True)
        return torch.cat(shifts), torch.cat(sums)
    shift = logits.float().amax(1, keepdim=True)  # a cast after this would split the compiled loop in two
    powers = (logits - shift).exp().to(logits.dtype)  # in fp32, the compiler would store them all
    logits.copy_(powers)
    return shift, powers.sum(1, keepdim=True, dtype=torch.float32)


class FusedHead(Head):
    """The head and the cross-entropy in one, a chunk of tokens at a time. Logits are never kept, nor gathered.

    A chunk's gradients are computed while its logits exist, in the forward pass. So the loss must go to `backward()`
    unscaled: scale the gradients afterwards instead.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weight: nn.Parameter,
        bias: nn.Parameter | None,
        group: ProcessGroup,
        device: torch.device,
        copies: ProcessGroup | None,
    ) -> None:
        nn.Module.__init__(self)
        self.weight, self.bias = weight, bias
        self.label_smoothing, self.vocab_size = spec.label_smoothing, spec.vocab_size
        self.group, self.copies = group, copies
        self.real_rows = max(spec.vocab_size - group.rank() * len(weight), 0)  # the rest are padding
        self.through_autograd = False
        self.learn: Learn = add_weight_gradient  # a zero-bubble schedule puts this off
        self.exponentiate = _exponentiate
        if device.type == "cuda":
            from .exponentiate_kernel import exponentiate  # Triton comes only with CUDA builds of torch

            self.exponentiate = exponentiate

    def forward(self, hidden: Tensor, targets: Tensor, scored: Tensor | None = None) -> Tensor:
        parameters = list(self.parameters()) if torch.is_grad_enabled() else []
        learners = [_learner(parameter, self.through_autograd) for parameter in parameters]
        if self.copies:
            targets, scored = all_gather(targets, self.copies), None
        with torch.no_grad():
            everything = all_gather(hidden.detach(), self.group)
            chosen, targets = (everything, targets) if scored is None else (everything[scored], targets[scored])
            gradient, chunks = torch.empty_like(chosen), math.ceil(len(chosen) / self._chunk_tokens())
            parts = zip(chosen.chunk(chunks), targets.chunk(chunks), gradient.chunk(chunks), strict=True)
            losses = torch.cat([self._token_losses(*part, learners) for part in parts])
            loss = (losses.chunk(self.copies.size())[self.copies.rank()] if self.copies else losses).sum()
        if not learners:
            return loss
        if scored is not None:
            gradient = torch.zeros_like(everything).index_copy_(0, scored, gradient)
        known = [(hidden, reduce_scatter(gradient, self.group))]
        known += zip(parameters, map(gradient_of, learners), strict=True) if self.through_autograd else ()
        inputs, gradients = zip(*known, strict=True)
        return cast(Tensor, _KnownGradients.apply(loss, gradients, *inputs))

    def whole_logits(self, hidden: Tensor, token: int) -> Tensor:
        """Those of one token, over the whole vocabulary and its padding."""
        return all_gather(self.logits(all_gather(hidden, self.group)[token]), self.group)

    def _chunk_tokens(self) -> int:
        rows, dim = self.weight.shape
        return loss_chunk_tokens(rows, dim, self.weight.element_size(), self.weight.device.type)

    def _token_losses(self, hidden: Tensor, targets: Tensor, hidden_gradient: Tensor, learners: list[Tensor]) -> Tensor:
        rows, mine = _locate(targets, self.weight, self.group)
        cells = torch.arange(len(rows), device=rows.device)[:, None], rows[:, None]  # `scatter_` would copy to fp32
        counted = (targets != NO_TARGET)[:, None]
        scores = self.logits(hidden)
        scores[:, self.real_rows :] = -1e30  # finite, for a rank that holds nothing but padding
        picked = scores[cells].float()
        # The target's logit, or with label smoothing a mix of it and the mean.
        aimed_at, real, uniform = picked * mine, scores[:, : self.real_rows], self.smoothing / self.vocab_size
        if uniform:
            aimed_at = (1 - self.smoothing) * aimed_at + uniform * real.sum(1, keepdim=True, dtype=torch.float32)
        shift, total = self.exponentiate(scores)

        # Two numbers per token are all that the ranks exchange.
        ours = torch.stack([shift + total.log(), aimed_at])
        log_totals, target_logits = all_gather(ours[None], self.group).unbind(1)
        log_total = log_totals.logsumexp(0)

        if learners:
            # The logits' gradient is `scale * scores - one_hot`. Applying `scale` to the narrow matrices beside
            # `scores` saves a pass over the vocabulary.
            scale = (shift - log_total).exp().clamp_min(1e-30).to(scores.dtype)
            scores[cells] = (((picked - log_total).exp() - (1 - self.smoothing) * mine) / scale).to(scores.dtype)
            if uniform:
                real -= uniform / scale
            scale *= counted
            torch.mul(input_gradient(self.weight, scores), scale, out=hidden_gradient)
            self.learn(learners[0], scores, hidden * scale)
            for bias in learners[1:]:
                gradient_of(bias).add_((scores.T @ scale).flatten())
        return (log_total - target_logits.sum(0)) * counted


class _KnownGradients(torch.autograd.Function):
    """Joins `loss` to the graphs of `inputs`, given its gradient for each."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: tuple[Tensor, ...], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.saved_tensors
