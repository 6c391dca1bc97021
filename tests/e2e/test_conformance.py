"""The conformance suite with the package, on each host of this release. See suite.py."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e import results
from tests.e2e.engines import HOSTS, release
from tests.e2e.operating.processes import clean_environment
from tests.e2e.test_table import unnamed_refusals

ROOT = Path(__file__).parents[2]
STORE = "STORE_SUITE_RESULTS"  # set it to replace the stored results with this run's


def run_suite(*arguments):
    command = [sys.executable, "-m", "tests.e2e.suite", *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=clean_environment(), capture_output=True, text=True
    )


@pytest.fixture(scope="module", params=HOSTS[release()], ids="-".join)
def suite(request, tmp_path_factory):
    folder = results.STORED if os.environ.get(STORE) else tmp_path_factory.mktemp("results")
    done = run_suite(*request.param, "--store", folder)
    return done, folder, results.Run(release(), *request.param, patched=True)


def test_no_option_is_wrong_or_kills_the_engine(suite):
    done, _, _ = suite
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]


def test_every_refusal_is_named_with_its_reason(suite):
    _, folder, run = suite
    unnamed = unnamed_refusals("-".join(run[:3]), results.load(folder, run))
    assert unnamed == [], "serve these, or give the reason in tests/e2e/refusals.yaml"


def test_the_table_in_the_docs_holds_these_results(suite):
    _, folder, run = suite
    cure = f"run: python -m tests.e2e.suite {run.chip} {run.runner} --store"
    assert results.load(folder, run) == results.load(results.STORED, run) != {}, cure


@pytest.mark.vllm(">=0.23,!=0.26.*")
def test_the_steps_kernels_give_the_references_answers_in_an_engine():
    chosen = ["--engines", "sync", "eagle", "--scenarios", "top_p", "logprobs", "seed"]
    done = run_suite(*HOSTS[release()][0], "--kernels", *chosen)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    (launched,) = re.findall("launched: (.*)", done.stdout)
    assert {"scan", "draw", "keep", "score", "accept"} <= set(launched.split())
