"""Imports torchtitan 0.3.0 so that it runs on CPU with torch 2.13. It is tuned for GPUs, not for this path."""

import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining.schedules import PipelineScheduleMulti, PipelineScheduleSingle


def _import_for_cpu() -> None:
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()  # needs triton; only for MoE
    with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
        from torchtitan.components import metrics
        from torchtitan.tools import utils

    # The parts of torch.cuda that it calls and torch.cpu lacks.
    metrics.device_module = utils.device_module = mock.Mock(
        device_count=lambda: 1,
        get_device_name=lambda device: "cpu",
        get_device_properties=lambda device: SimpleNamespace(total_memory=1),
        memory_stats=lambda device: {},
    )
    utils.get_local_device = lambda: torch.device("cpu")


_set_divide_factor = FSDPModule.set_gradient_divide_factor


def _set_divide_factor_on_gloo(self: FSDPModule, factor: float) -> None:
    _set_divide_factor(self, factor)
    self.set_force_sum_reduction_for_comms(True)  # gloo has no pre-multiplied sum


def _step_on_microbatches(self: Any, *, arg_mbs: Any, kwarg_mbs: Any, target_mbs: Any, **options: Any) -> None:
    """In later releases of torch, `step` takes a batch that is already split."""
    for stage in self._stages if isinstance(self, PipelineScheduleMulti) else [self._stage]:
        stage.has_backward = self._has_backward
        stage.clear_runtime_states()
    self._step_microbatches(arg_mbs, kwarg_mbs, target_mbs, **options)


_import_for_cpu()
FSDPModule.set_gradient_divide_factor = _set_divide_factor_on_gloo
PipelineScheduleSingle.step = PipelineScheduleMulti.step = _step_on_microbatches
