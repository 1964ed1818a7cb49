import pytest
import torch

from shardline.model.transformer import Transformer

from ..commands import compose

PARAMETERS = {
    "gpt2": 124_439_808,
    "smollm2_135m": 134_515_008,
    "llama3_1b": 1_235_814_400,
    "llama3_8b": 8_030_261_248,
    "llama2_7b": 6_738_415_616,
    "llama2_13b": 13_015_864_320,
    "llama2_70b": 68_976_648_192,
    "t5_small": 60_506_624,
    "bert_base": 109_514_298,
}


@pytest.mark.parametrize("preset", PARAMETERS)
def test_preset_has_its_published_size(preset):
    spec = compose(f"model={preset}").model
    with torch.device("meta"):
        built = sum(parameter.numel() for parameter in Transformer(spec).parameters())
    assert built == spec.parameter_count == PARAMETERS[preset]


def test_head_size_follows_an_overridden_width():
    assert compose("model.dim=512", "model.heads=8").model.head_dim == 64
