"""The fused loss's pass over the logits on a GPU: one read and one write.

Subtracting a row's maximum would take a read of its own. Any shift near it serves as well, because bf16 has the range
of fp32. So a row starts with the maximum of its first block, and is rescaled only if a later one is far higher.
"""

# pyright: reportInvalidTypeForm=false, reportIndexIssue=false, reportOperatorIssue=false, reportArgumentType=false

import torch
import triton
import triton.language as tl
from torch import Tensor

HEADROOM = 30.0  # e**30 times any vocabulary is far from overflow, even in the matmuls that follow
BLOCK = 4096
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}  # Triton warns unless the second is stated


@triton.jit
def _kernel(
    logits: tl.tensor,
    shifts: tl.tensor,
    totals: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADROOM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    cells = logits + row * WIDTH + lanes
    shift = tl.full((), -3e38, tl.float32)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        inside = start + lanes < WIDTH
        block = tl.load(cells + start, inside, float("-inf")).to(tl.float32)
        peak = tl.max(block)
        if peak > shift + HEADROOM:
            factor = tl.exp(shift - peak)
            sums *= factor
            tl.debug_barrier()  # the earlier stores must have landed
            for earlier in range(0, start, BLOCK):
                tl.store(cells + earlier, tl.load(cells + earlier) * factor)
            shift = peak
        powers = tl.exp(block - shift)
        sums += powers
        tl.store(cells + start, powers, inside)
    tl.store(shifts + row, shift)
    tl.store(totals + row, tl.sum(sums))


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = logits.shape
    shifts, totals = torch.empty(2, rows, 1, dtype=torch.float32, device=logits.device)
    _kernel[(rows,)](logits, shifts, totals, width, BLOCK, HEADROOM, **OPTIONS)
    return shifts, totals
