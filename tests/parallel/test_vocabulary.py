from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from shardline.model.batch import NO_TARGET
from shardline.model.spec import ModelSpec
from shardline.parallel.gradients import add_weight_gradient, input_gradient
from shardline.parallel.layout import Layout
from shardline.parallel.vocabulary import FusedHead
from shardline.parallel.workload import Workload

from ..samples import LLAMA, relative_error
from .harness import Case, build_engine, microbatches

VOCABULARY, DIM = 20_000, 16


class LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.entries = max(self.entries, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def fused_and_exact(device, tokens, spread):
    """Errors of the loss and both gradients against fp64, and the largest tensor that was made."""
    torch.manual_seed(0)
    weight = torch.randn(VOCABULARY, DIM, device=device) * torch.linspace(0.1, 1, VOCABULARY, device=device)[:, None]
    hidden = torch.randn(tokens, DIM, device=device) * spread
    targets = torch.randint(VOCABULARY, (tokens,), device=device)
    targets[::5] = NO_TARGET
    exact = [tensor.double().requires_grad_() for tensor in (hidden, weight)]
    exact_loss = F.cross_entropy(exact[0] @ exact[1].T, targets, reduction="sum")
    exact_loss.backward()

    rank, ranks = dist.get_rank(), dist.get_world_size()
    own_hidden, own_weight = (nn.Parameter(tensor.chunk(ranks)[rank].clone()) for tensor in (hidden, weight))
    with LargestTensor() as largest:
        loss = FusedHead(ModelSpec(vocab_size=VOCABULARY), own_weight, None, dist.group.WORLD, device, None)(
            own_hidden, targets
        )
        loss.backward()
    errors = [relative_error(loss.detach(), exact_loss.detach())]
    for ours, theirs in zip((own_hidden, own_weight), exact, strict=True):
        errors.append(relative_error(ours.grad, theirs.grad.chunk(ranks)[rank]))
    return errors, largest.entries


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("spread", [1, 20], ids=["mild", "logits-in-the-hundreds"])
def test_fused_loss_matches_fp64(run_on, count, spread):
    for errors, _ in run_on(count, fused_and_exact, 502, spread):
        assert max(errors) < 1e-5


def compiled_powers(device, logits):
    head = build_engine(device, Case(LLAMA, Layout(), compile=True)).model.pipeline.stages[0].head
    logits = torch.tensor(logits)
    return [each.numpy() for each in (*head.exponentiate(logits), logits)]


def test_the_compiled_exponential_is_exact_down_to_underflow_and_keeps_a_nan(ranks):
    logits = torch.linspace(300, 0, 1001).repeat(3, 1)
    logits[1, 1:], logits[2, 500] = -1e30, torch.nan  # the first is padding
    [(shifts, sums, powers)] = ranks.run(1, "cpu", compiled_powers, logits.numpy())
    exact = (logits - torch.tensor(shifts)).double().exp().numpy()
    assert powers == pytest.approx(exact, rel=3e-7, abs=2e-38, nan_ok=True)
    assert sums[:, 0] == pytest.approx([exact[0].sum(), 1, torch.nan], rel=1e-6, nan_ok=True)


def test_no_tensor_grows_with_tokens_times_vocabulary(ranks):
    [(_, few)], [(_, many)] = (ranks.run(1, "cpu", fused_and_exact, tokens, 1) for tokens in (416, 1664))
    assert many == few < 416 * VOCABULARY


def test_bf16_gradients_of_a_weight_in_several_pieces(device_type):
    torch.manual_seed(0)
    weight, x, grad = (
        torch.randn(shape, device=device_type).bfloat16() for shape in ((2500, 1024), (8, 1024), (8, 2500))
    )
    for passes in (1, 2):
        add_weight_gradient(weight, grad, x)
        assert relative_error(weight.grad, passes * grad.double().T @ x.double()) < 2**-8
    assert relative_error(input_gradient(weight, grad), grad.double() @ weight.double()) < 2**-8


@pytest.mark.parametrize(
    "rows, settings, spread",
    [
        (8, {"dp": 2}, True),
        (8, {"cp": 2, "zero": 3}, True),
        (64, {"dp": 2}, False),
        (8, {"dp": 2, "tp": 8}, False),
        (8, {"dp": 2, "zero": 0}, False),
        (8, {"dp": 4, "zero_ranks": 2}, False),
        (8, {"dp": 2, "engine": "deepspeed"}, False),
        (8, {}, False),
        (16, {"dp": 16}, False),
    ],
)
def test_copies_split_the_tables_where_a_step_has_few_tokens(rows, settings, spread):
    assert Workload(ModelSpec(vocab_size=32_000, heads=8), 512, rows).spreads_vocabulary(Layout(**settings)) == spread


def embedding_has_gradient_by_pass(device, vocabulary):
    case = Case(replace(LLAMA, vocab_size=vocabulary), Layout(micro_batch_size=2))
    engine, found = build_engine(device, case), []
    embedding = engine.model.pipeline.stages[0].embedding
    embedding.register_forward_pre_hook(lambda module, _: found.append(module.weight.grad is not None))
    engine.compute_gradients(microbatches(engine, case, 0))
    return [*found, embedding.weight.grad is not None]


@pytest.mark.parametrize("vocabulary, passes_without", [(257, 1), (2001, 4)])
def test_a_large_embedding_gets_its_gradient_only_in_the_last_pass(ranks, vocabulary, passes_without):
    [found] = ranks.run(1, "cpu", embedding_has_gradient_by_pass, vocabulary)
    assert found == [False] * passes_without + [True] * (5 - passes_without)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_gpu_kernel_compiles_for_an_h100_without_a_warning(tmp_path, monkeypatch):
    """This takes no GPU, so it follows Triton's releases on any machine."""
    triton = pytest.importorskip("triton")
    from shardline.parallel import exponentiate_kernel as module

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"WIDTH": 50_304, "BLOCK": module.BLOCK, "HEADROOM": module.HEADROOM}
    types = {"logits": "*bf16", "shifts": "*fp32", "totals": "*fp32"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(module._kernel, types, constants)
    h100 = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    assert triton.compile(source, h100, module.OPTIONS).asm["cubin"]
