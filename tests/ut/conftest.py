"""These folders mirror the package. The end of a file's name says which environment runs it."""

from importlib import metadata
from pathlib import Path

import pytest

from tests.support.seeding import seed_global_generators


def _is_installed(distribution):
    return any(metadata.distributions(name=distribution))


_NEEDS = {"compile": "triton-ascend", "ascend": "vllm-ascend", "vllm": "vllm"}
SUITE = next((suite for suite, name in _NEEDS.items() if _is_installed(name)), "unit")

if SUITE == "unit":
    from tests.support.fixtures.ops import backend  # noqa: F401
    from tests.support.fixtures.world import bare, world  # noqa: F401
elif SUITE == "vllm":
    from tests.support.fixtures.releases import *  # noqa: F403


@pytest.fixture(autouse=True)
def _seeded():
    seed_global_generators()


def pytest_ignore_collect(collection_path):
    if not collection_path.name.startswith("test_"):
        return None
    suffix = collection_path.stem.rpartition("_")[2]
    if suffix == "gpu":
        return not Path("/dev/nvidiactl").exists()
    return (suffix if suffix in _NEEDS else "unit") != SUITE
