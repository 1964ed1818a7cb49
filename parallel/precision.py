"""What each precision computes in. Stored weights, gradients and optimizer state are always fp32."""

import torch

COMPUTE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
