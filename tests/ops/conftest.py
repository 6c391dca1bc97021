"""Runs each test on both back ends: compiled on a GPU, or else under Ascend's rules on the CPU."""

from contextlib import ExitStack

import pytest
import torch
from hypothesis import HealthCheck, settings

from ascend_patches import runtime
from ascend_patches.profiles import PROFILES

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60 if ON_GPU else 15,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    """Strict, so that a kernel that fails cannot pass by falling back."""
    name = "310p" if request.param == "torch" else "cuda" if ON_GPU else "910b"
    before = (runtime.profile, runtime.strict)
    runtime.configure(PROFILES[name], strict_mode=True)
    with ExitStack() as rules:
        if not ON_GPU:
            from tests.support.ascend_rules import launch_rules, memory_rules

            rules.enter_context(launch_rules(name))
            if not request.node.get_closest_marker("large"):
                rules.enter_context(memory_rules())
        yield request.param
    runtime.configure(before[0], strict_mode=before[1])
