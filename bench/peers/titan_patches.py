"""What torchtitan 0.5 needs before it is imported. It is tuned for GPUs, not for the CPU path opened here."""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.variables import ConstantVariable, TensorVariable


def _skip_data_libraries() -> None:
    """The benchmark brings ready tokens, and grain has no build for Python 3.15."""
    for name in ("grain", "grain.python", "renderers", "renderers.base", "renderers.configs"):
        sys.modules[name] = mock.MagicMock()


def _import_for_cpu() -> None:
    with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
        from torchtitan.tools import utils

    # The parts of torch.cuda that it calls and torch.cpu lacks.
    utils.device_module = mock.Mock(
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda device: "cpu",
        get_device_properties=lambda device: SimpleNamespace(total_memory=1),
        memory_stats=lambda device: {},
    )


def _trace_collectives() -> None:
    """Dynamo refuses to read `grad_fn`, which TP's collectives do only to guard an option that is off here."""
    TensorVariable.method_attr_grad_fn = lambda self, tx: ConstantVariable.create(None)


_skip_data_libraries()
_trace_collectives()
if not torch.cuda.is_available():
    _import_for_cpu()
