"""How many NaNs each row of logits holds."""

import torch

from ascend_patches.device import backend
from ascend_patches.device.tensors import check_logits

OPERATION = "nan_count"
_KERNELS = f"{__package__}.kernels"


def count(logits: torch.Tensor) -> torch.Tensor:
    check_logits(logits, logits.shape[0])
    if logits.numel() == 0 or logits.stride(1) != 1:
        return _with_torch(logits)
    return backend.run(OPERATION, _with_triton, _with_torch, logits)


def _with_triton(logits: torch.Tensor) -> torch.Tensor:
    out = logits.new_empty(logits.shape[0], dtype=torch.int32)
    backend.kernels(_KERNELS).apply(logits, out)
    return out


def _with_torch(logits: torch.Tensor) -> torch.Tensor:
    return (logits != logits).float().sum(1).int()
