import os
from types import SimpleNamespace

import pytest
import torch

from ascend_patches.core import runtime
from ascend_patches.features.request_checks import support
from ascend_patches.features.request_checks.check import submit
from ascend_patches.harness.request import Request
from ascend_patches.harness.v2 import v2_driver
from tests.support.patched_host import on_patched_host


def refuse_and_serve():
    with pytest.raises(Exception, match=r"(?i)token id -1|holds -1|out of vocab") as refusal:
        submit([1, -1])
    longest = submit([1], max_tokens=2**40).sampling_params.max_tokens
    return type(refusal.value).__name__, longest < 2**31, sum(runtime.errors.values())


def test_a_refusal_is_the_clients_error_and_not_the_patchs():
    kind, fits_an_int32, errors = on_patched_host("910b", refuse_and_serve)
    assert kind in ("VLLMValidationError", "ValueError")
    assert (fits_an_int32, errors) == (True, 0)


def verdicts_on_sizes():
    """For each size, whether the V2 sampler takes it, and whether the front end does."""
    verdicts = []
    for extra in (0, 1):
        for request in (
            Request(allowed_token_ids=list(range(1024 + extra))),
            Request(logit_bias=dict.fromkeys(range(1024 + extra), 1.0)),
            Request(min_tokens=1, stop_token_ids=list(range(128 + extra))),
            Request(bad_words=[[1]] * (128 + extra)),
            Request(bad_words=[[1] * (1024 + extra)]),
        ):
            stops, engine = set(request.stop_token_ids or ()), support.Engine(26, v2=True)
            params = SimpleNamespace(**vars(request))
            passes = not list(support.to_sizes(params, request.bad_words, stops, engine))
            try:
                v2_driver([request], 2000, torch.device("cpu"))
            except ValueError:
                verdicts.append((False, passes))
            else:
                verdicts.append((True, passes))
    return verdicts


@pytest.mark.vllm_ascend("==0.26.*")
def test_the_front_end_knows_the_v2_samplers_limits():
    assert on_patched_host("910b", verdicts_on_sizes) == [(True, True)] * 5 + [(False, False)] * 5


def start_v2():
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    submit([1])


@pytest.mark.vllm_ascend("==0.18.*")
def test_a_v2_runner_that_cannot_start_is_refused_with_the_cure():
    with pytest.raises(ValueError, match="Unset VLLM_USE_V2_MODEL_RUNNER"):
        on_patched_host("910b", start_v2)
