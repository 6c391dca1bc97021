"""`benchmarks.options` has a case for every option, each case runs, and a miss is seen."""

import argparse
import os
import tempfile
from pathlib import Path

import pytest

from benchmarks import option_cases, options
from tests.support.host import on_host


def fields_with_no_case():
    from vllm import SamplingParams

    covered = set().union(*map(option_cases.fields_of, option_cases.of_this_release().values()))
    return {name for name in SamplingParams.__struct_fields__ if name[0] != "_"} - covered


def test_every_public_field_of_sampling_params_has_a_case():
    assert on_host("910b", fields_with_no_case) == set()


def failures_at_a_toy_size():
    from ascend_patches.core import runtime
    from benchmarks.option_server import configure

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # vllm-ascend 0.35 writes there
        config = configure(Path(folder), vocabulary=1000, requests=2)
        side = options.Side(config, argparse.Namespace(requests=2, vocabulary=1000))
        side.start(patched=True)
        jobs = [
            options.Job(name, part, 4)
            for name in option_cases.of_this_release()
            for part in options.PARTS
            if options.jobs_of(name, part)
        ]
        answers = {job: side.answer(job) for job in jobs}
    failures = {job: found for job, found in answers.items() if isinstance(found, options.Failure)}
    return failures, set(runtime.calls)


@pytest.mark.vllm("==0.35.*")
def test_each_case_runs_and_reaches_the_patches():
    failures, called = on_host("310p", failures_at_a_toy_size)
    assert failures == {}
    assert called >= {"request_checks", "grammar_holds", "v2_forced_tokens_310p"}


def side(*seconds):
    turns = iter(seconds * 300)
    return lambda _: next(turns)


@pytest.mark.parametrize(
    ("package", "is_within"),
    [(side(1.19), True), (side(1.21), False), (side(1.1, 1.1, 9), True), (side(2, 2, 1), False)],
)
def test_the_verdict_follows_the_usual_round_and_not_the_odd_one(package, is_within):
    assert options._report(side(1.0), package, ["none"], ["admission"]) == is_within


def test_a_case_that_fails_only_with_the_package_is_no_pass():
    failing = side(options.Failure("odd"))
    with pytest.raises(RuntimeError, match="cannot be timed"):
        options._report(side(1.0), failing, ["none"], ["admission"])
    assert not options._report(failing, side(1.0), ["none"], ["admission"])
