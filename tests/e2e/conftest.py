"""Starting an engine is most of a test's cost, so what several files need runs once."""

import importlib.metadata

import pytest
from packaging.version import Version

from tests.e2e import busy_workload, ring_model
from tests.e2e.engine import run_engine


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ring_model")
    ring_model.write_model(folder)
    return folder


@pytest.fixture(scope="session")
def eagle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ring_drafter")
    ring_model.write_drafter(folder)
    return {"method": "eagle", "model": str(folder), "num_speculative_tokens": 3}


@pytest.fixture(scope="session")
def ngram():
    return {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    }


@pytest.fixture(scope="session")
def run_busy(tmp_path_factory, model):
    """Runs the busy workload on the ring model, with the given speculative config."""

    def run(drafts, **options):
        folder = tmp_path_factory.mktemp("busy")
        engine = busy_workload.engine(model, speculative_config=drafts)
        return run_engine(folder, engine, busy_workload.REQUESTS, **options)

    return run


@pytest.fixture(scope="session")
def unpatched(run_busy, ngram, eagle):
    """The busy workload's right tokens, which depend on neither the runner nor the drafts.

    They come from V1 while it exists, because V2's own bad words once misread the drafts.
    """
    if Version(importlib.metadata.version("vllm")).release < (0, 34):
        return run_busy(ngram, runner="v1", device=None, ablate=True)
    return run_busy(eagle, runner="v2", device=None)
