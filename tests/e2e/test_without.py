"""The table's "without" side, on one host. If the suite finds no fault there, it has gone blind."""

import pytest

from tests.e2e import results
from tests.e2e.engines import release
from tests.e2e.test_conformance import run_suite


@pytest.mark.vllm("==0.35.*")
def test_the_release_alone_has_the_faults_that_the_table_shows(tmp_path):
    run = results.Run(release(), "310p", "v2", patched=False)
    done = run_suite(run.chip, run.runner, "--without", "--store", tmp_path)
    found = results.load(tmp_path, run)
    assert {"crash", "wrong"} <= {v for cell in found.values() for v in cell}, done.stderr[-3000:]
    cure = f"run: python -m tests.e2e.suite {run.chip} {run.runner} --without --store"
    assert found == results.load(results.STORED, run), cure
