"""The testbed refuses a start that would go wrong later, and says what to do."""

import sys

import ascend_patches_testbed as testbed
import pytest


def test_starting_after_importing_vllm_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", object())
    with pytest.raises(RuntimeError, match="before importing it"):
        testbed.start()


def test_an_unknown_chip_is_an_error_that_lists_the_known_ones():
    with pytest.raises(ValueError, match="910b, 910c, 310p"):
        testbed.start("910z")
