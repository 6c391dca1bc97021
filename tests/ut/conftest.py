import importlib.metadata
import logging
import os
import sys

import pytest
import wrapt.importer

from tests.ut.world import World

_ABSENT = ("torch", "torch_npu", "triton", "vllm", "vllm_ascend")
_OWN = ("ascend_patches", "site_code", "site_lib")


def _take_modules():
    names = [name for name in sys.modules if name.partition(".")[0] in (*_ABSENT, *_OWN)]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def bare(tmp_path, mocker, monkeypatch, caplog, capsys):
    """A machine with nothing installed, in a process that has yet to import us."""
    world = World(tmp_path, caplog, capsys)

    def version(package):
        if package not in world.versions:
            raise importlib.metadata.PackageNotFoundError(package)
        return world.versions[package]

    kept = {k: v for k, v in os.environ.items() if not k.startswith(("ASCEND_", "VLLM_"))}
    mocker.patch.dict(os.environ, kept, clear=True)
    mocker.patch.dict(wrapt.importer._post_import_hooks, clear=True)
    mocker.patch("importlib.metadata.version", version)
    # The real vLLM, if another test has loaded it, keeps its log to itself.
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [])
    caplog.set_level(logging.INFO, "vllm.ascend_patches")
    monkeypatch.syspath_prepend(tmp_path)
    world.set(ASCEND_PATCHES_LIVE_DIR=tmp_path)
    saved = _take_modules()
    sys.modules.update(dict.fromkeys(_ABSENT))
    yield world
    _take_modules()
    sys.modules.update(saved)


@pytest.fixture
def world(bare):
    """A small vLLM 0.26 on the 910B profile, and one site patch, `mine`, that triples."""
    bare.install_stack()
    bare.set(ASCEND_PATCHES_DEVICE="910b")
    bare.declare()
    return bare
