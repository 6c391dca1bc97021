"""Each fault is there without its patch, and gone with it."""

import pytest

from ascend_patches.features.drafts.check import CHECKS
from ascend_patches.harness.driver import CPU
from tests.support.ascend_rules import LaunchError
from tests.support.samplers import HAS_V1, record_of


@HAS_V1
def test_a_step_with_drafts_launches_nothing_on_the_310p(start, rules):
    rules("310p")
    small = [case for case in CHECKS["v1_no_triton"].cases(CPU) if "100 ids" in case.name]
    start("310p", without=["v1_no_triton"])
    for case in small:
        with pytest.raises(LaunchError, match="Ascend310P3"):
            case.run()
    start("310p")
    for case in small:
        case.run()
    assert record_of("v1_no_triton").calls == 2
