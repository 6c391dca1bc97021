"""The runner and chip pairs that each vllm-ascend release can sample on, as pytest parameters."""

import pytest

from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import v2_driver

DRIVERS = {"v1": V1Driver, "v2": v2_driver}

# 0.20 to 0.24 force the V1 runner, and 0.35 has none. 0.18's V2 runner does not start on its own
# vLLM, but its sampler can be driven.
_RELEASES = {
    ("v1", "910b"): "<0.27",
    ("v1", "310p"): "<0.27",
    ("v2", "910b"): "!=0.23.*",
    ("v2", "310p"): ">=0.35",
}


def path(runner, profile, *values, releases=None):
    """One parameter set, `(runner, profile, *values)`, for the releases that have this path."""
    marks = pytest.mark.vllm_ascend(",".join(filter(None, (_RELEASES[runner, profile], releases))))
    name = "-".join(map(str, (runner, profile, *values)))
    return pytest.param(runner, profile, *values, marks=marks, id=name)


EVERY_PATH = [path(*pair) for pair in _RELEASES]
