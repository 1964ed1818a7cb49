import pytest
import torch
import torch.nn.functional as F

from shardline.model.attention import Mask, attend
from shardline.model.batch import Batch
from shardline.model.rope import rotations
from shardline.model.spec import ModelSpec

from ..samples import GPT2, LLAMA, batch_of, plain_model, relative_error


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("seed", range(32))
def test_attention_and_its_gradients_match_a_dense_mask_in_fp64(device_type, seed, dtype, tolerance, monkeypatch):
    monkeypatch.setattr("shardline.model.cpu_attention.MOST_SCORES", [2**20, 2**15, 1, 2**16, 2**20][seed % 5])
    torch.manual_seed(seed)
    rows, seq_len = int(torch.randint(1, 7, ())), int(torch.randint(2, 300, ()))
    heads, kv_heads = [(4, 4), (4, 2), (3, 1)][seed % 3]
    starts = torch.rand(rows, seq_len) < [0.005, 0.05, 0.6][seed % 3] if seed % 4 else None
    window = [3, 63, 64, 65, 7, 100, 2, 128][seed % 8] if seed % 16 >= 8 else None
    batch = Batch.of(torch.zeros(rows, seq_len, dtype=torch.int64), starts=starts)
    *inputs, grad = (torch.randn(rows * seq_len, count, 16).to(dtype) for count in (heads, kv_heads, kv_heads, heads))

    owner = (batch.positions.flatten() == 0).cumsum(0)
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    allowed = (owner[:, None] == owner).tril().triu(1 - (window or seq_len))
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in exact), allowed, enable_gqa=True)
    expected = [expected.transpose(0, 1), *torch.autograd.grad(expected.transpose(0, 1), exact, grad.double())]

    inputs = [tensor.to(device_type).requires_grad_() for tensor in inputs]
    out = attend(*inputs, Mask.of(batch.to(torch.device(device_type)), window))
    for actual, wanted in zip([out, *torch.autograd.grad(out, inputs, grad.to(device_type))], expected, strict=True):
        assert relative_error(actual.detach(), wanted.detach()) < tolerance


@pytest.mark.parametrize("bias", [3, 10])
def test_bf16_attention_is_as_exact_when_biases_make_all_scores_large(device_type, bias):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 256, 2, 64, device=device_type)
    shared = bias * torch.randn(2, 64, device=device_type)
    inputs = [tensor.bfloat16() for tensor in (q + shared, k / bias + shared, v)]
    exact = F.scaled_dot_product_attention(*(x.double().transpose(0, 1) for x in inputs), is_causal=True)
    assert relative_error(attend(*inputs, Mask(256, None, 256)), exact.transpose(0, 1)) < 1e-2


@pytest.mark.parametrize("spec", [LLAMA, GPT2], ids=["llama", "gpt2"])
@torch.no_grad()
def test_packed_documents_give_the_logits_of_each_alone(spec):
    model, batch = plain_model(spec), batch_of(0)
    lengths = batch.documents.diff().tolist()
    assert len(lengths) > len(batch.tokens)
    alone = torch.cat([model.logits(Batch.of(text[None]))[0] for text in batch.tokens.flatten().split(lengths)])
    assert relative_error(model.logits(batch).flatten(0, 1), alone) < 1e-5


def test_rotations_stay_exact_far_into_a_row():
    table = rotations(ModelSpec(dim=128, heads=1), torch.tensor([8191]))
    angles = 8191 / 10_000 ** (torch.arange(0, 128, 2, dtype=torch.float64) / 128)
    assert (table[:, 0, 0] - torch.stack([angles.cos(), angles.sin()])).abs().max() < 0.01
