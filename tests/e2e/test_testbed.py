"""The testbed shares environments with other tests, and must stay out of their way."""

import sys
from importlib.metadata import entry_points

import ascend_patches_testbed as testbed
import pytest


def test_an_installed_testbed_takes_over_only_when_switched_on(monkeypatch):
    (entry,) = entry_points(group="vllm.platform_plugins", name="ascend_patches_testbed")
    monkeypatch.delenv("ASCEND_PATCHES_TESTBED", raising=False)
    assert entry.load()() is None
    monkeypatch.setenv("ASCEND_PATCHES_TESTBED", "1")
    assert entry.load()() is not None


def test_setting_the_environment_after_importing_vllm_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", object())
    with pytest.raises(RuntimeError, match="before importing it"):
        testbed.set_environment()
