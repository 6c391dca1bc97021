"""Times a step as a caller feels it: from the call until the device has finished."""

import statistics
import time
from collections.abc import Callable

import torch


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def median_microseconds(
    step: Callable[[], object],
    device: torch.device,
    between: Callable[[], object] = lambda: None,
    repeats: int = 50,
) -> float:
    warm_ups, repeats = (1, 3) if device.type == "cpu" else (3, repeats)
    times = []
    for _ in range(warm_ups + repeats):
        between()
        synchronize(device)
        start = time.perf_counter()
        step()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_ups:]) * 1e6
