"""The blocks' matmuls in fp8, through torchao. The head, attention and everything stored keep their precision."""

from torch import Tensor

from ..model.layers import Linear
from ..model.transformer import Transformer


def use_fp8(stage: Transformer) -> None:
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    # torchao's public conversion swaps nn.Linear modules. Its matmul alone composes with our tensor parallelism.
    config = Float8LinearConfig()
    matmuls = Float8Linear(16, 16, config=config, device="meta").linear_mm_config

    def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = matmul_with_hp_or_float8_args.apply(x, weight.t(), matmuls, config)
        assert isinstance(out, Tensor)
        return out if bias is None else out + bias

    for module in stage.modules():
        if isinstance(module, Linear):
            module.project = project
