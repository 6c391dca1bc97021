"""The V2 sampler's NaN count."""

from types import ModuleType
from typing import Any

import torch

from ascend_patches.core.libdevice import cann_libdevice
from ascend_patches.features.nan_count import ops


def get_num_nans(original: Any, logits: torch.Tensor) -> torch.Tensor:
    return ops.count(logits)


def libdevice(original: ModuleType) -> ModuleType | None:
    return cann_libdevice()
