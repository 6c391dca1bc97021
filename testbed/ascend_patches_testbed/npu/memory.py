"""The chip's memory counters. Nothing is counted: an engine only needs figures that add up."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ascend_patches_testbed.npu import sleep


def counters(total: int) -> dict[str, Callable[..., Any]]:
    """By their names in `torch.npu`."""
    # A worker asserts that its model took some memory, so each reading is a byte lower.
    free = itertools.count(total, -1)
    return {
        "mem_get_info": lambda device=None: (next(free) - sleep.mapped_bytes(), total),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_allocated": lambda device=None: 0,
        "memory_reserved": lambda device=None: 0,
        "max_memory_allocated": lambda device=None: 0,
        "reset_peak_memory_stats": lambda device=None: None,
        "empty_cache": lambda: None,
    }
