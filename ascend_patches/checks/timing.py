"""Times a step as a caller feels it: from the call until the device has finished."""

import statistics
import time

import torch

from ascend_patches.checks.base import Workload
from ascend_patches.checks.machine import synchronize


def median_microseconds(workload: Workload, device: torch.device) -> float:
    warm_ups, repeats = (1, 3) if device.type == "cpu" else (5, 50)
    times = []
    for _ in range(warm_ups + repeats):
        workload.between()
        synchronize(device)
        start = time.perf_counter()
        workload.step()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_ups:]) * 1e6
