"""Patches that come or go while requests run, and kernels that the toolchain refuses."""

import os
import random

import pytest
import torch

import ascend_patches
from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios
from tests.support.samplers import BAD_WORDS, PENALTIES, record_of

VOCAB = 64


def admit(patch_id, driver, drafts):
    """Admit two requests, and return a function that checks one step and commits a token."""
    bans = "bad_words" in patch_id
    make = scenarios.censored if bans else scenarios.penalised
    rng = random.Random(0)
    made = driver([make(rng, VOCAB, 5, 3, drafts) for _ in range(2)], VOCAB)
    expected = bad_words if bans else penalties

    def step():
        scenarios.compare(made, expected, torch.float32)
        made.advance([[rng.randrange(VOCAB)] for _ in made.requests])

    return step


def drafts_that_upstream_gets_right(patch_id):
    return 0 if patch_id == "v2_bad_words" else 2


@pytest.mark.parametrize("profile", ["910b", "310p"])
@pytest.mark.parametrize(("patch_id", "driver"), PENALTIES + BAD_WORDS)
def test_a_request_that_is_older_than_the_patch_is_served(start, rules, profile, patch_id, driver):
    rules()
    step = admit(patch_id, driver, drafts=2)
    start(profile)
    step()
    step()
    assert record_of(patch_id).calls == 2


@pytest.mark.parametrize("profile", ["910b", "310p"])
@pytest.mark.parametrize(("patch_id", "driver"), PENALTIES + BAD_WORDS)
def test_vllm_takes_over_in_mid_request_after_a_revert(start, rules, profile, patch_id, driver):
    rules()
    start(profile)
    step = admit(patch_id, driver, drafts_that_upstream_gets_right(patch_id))
    step()
    ascend_patches.revert()
    step()
    assert (record_of(patch_id).state, record_of(patch_id).calls) == ("disabled", 1)


@pytest.fixture
def refused(rules):
    """The launches of our kernels, none of which this toolchain can compile."""
    attempts = []

    def compiles(launch):
        if not launch.kernel.startswith("_"):  # vLLM's own all do
            attempts.append(launch.kernel)
            raise RuntimeError("ub overflow, requires 2097152 bits while 1572864 bits available")
        return True

    rules(run=compiles)
    return attempts


WITH_KERNELS = [*PENALTIES, BAD_WORDS[0]]


@pytest.mark.parametrize(("patch_id", "driver"), WITH_KERNELS)
def test_a_kernel_that_does_not_compile_costs_one_warning(
    start, refused, warnings_logged, patch_id, driver
):
    start(strict=False)
    step = admit(patch_id, driver, drafts=2)
    assert len(refused) == 1, "the warm-up meets it, before any request"
    step()
    step()
    (warning,) = warnings_logged()
    assert "torch back end" in warning
    record = record_of(patch_id)
    assert (record.state, record.backend, len(refused)) == ("applied", "torch", 1)
    assert "ub overflow" in record.reason


@pytest.mark.parametrize(("patch_id", "driver"), WITH_KERNELS)
def test_strict_mode_stops_at_the_warm_up(start, refused, patch_id, driver):
    start()
    with pytest.raises(ascend_patches.PatchError, match=r"STRICT.*ub overflow"):
        admit(patch_id, driver, drafts=2)
    assert record_of(patch_id).calls == 0


def test_a_toggle_is_copied_to_rays_workers(start):
    from vllm.ray.ray_env import get_env_vars_to_copy

    os.environ["ASCEND_PATCH_MROPE"] = "0"
    assert "ASCEND_PATCH_MROPE" not in get_env_vars_to_copy()
    start(without=["mrope"])
    assert {"ASCEND_PATCH_MROPE", "ASCEND_PATCHES_DEVICE"} <= get_env_vars_to_copy()


def test_a_toggle_that_ray_is_told_to_leave_out_is_reported(start, mocker, warnings_logged):
    from vllm.ray import ray_env

    mocker.patch.object(ray_env, "RAY_NON_CARRY_OVER_ENV_VARS", {"ASCEND_PATCH_MROPE"})
    start(without=["mrope"])
    assert "ASCEND_PATCH_MROPE" not in ray_env.get_env_vars_to_copy()
    (warning,) = warnings_logged()
    assert "ASCEND_PATCH_MROPE will not reach Ray's workers" in warning
