"""`verify`'s check of each sampling fault passes with its patch, and finds the fault without."""

import pytest

from ascend_patches.core import runtime
from ascend_patches.harness.checks import check_of
from ascend_patches.harness.driver import CPU
from ascend_patches.patching.process import manager
from tests.support.patched_host import on_patched_host


def mismatches(patch_id):
    """The names of the cases that fail, and how often the patch was reached."""
    patch = next(patch for patch in manager().patches if patch.id == patch_id)
    failed = []
    for case in check_of(patch).cases(CPU):
        try:
            case.run()
        except AssertionError:
            failed.append(case.name)
    return failed, runtime.calls[patch_id]


def on(profile, patch_id, releases):
    return pytest.param(profile, patch_id, marks=pytest.mark.vllm_ascend(releases))


WRONG_RESULTS = [
    on("910b", "v1_top_k_top_p", "<0.27"),
    on("910b", "v1_draft_acceptance", "<0.18"),
    on("310p", "v1_draft_acceptance", "<0.18"),
    on("910b", "v1_seeded_recovery", "<0.27"),
    on("310p", "v1_seeded_310p", ">=0.18,<0.27"),
    on("910b", "v2_draft_acceptance", ">=0.25,<0.27"),
    on("910b", "v1_launcher_stages", ">=0.17,<0.24"),
    on("910b", "v1_async_history", "<0.31"),
    on("310p", "v2_bad_words_310p", ">=0.35"),
    on("910b", "stops", ">=0.13"),
    on("910b", "bad_word_spelling", ">=0.13"),
    on("910b", "logprob_text", "==0.26.*"),
    on("910b", "whole_streams", "==0.26.*"),
    on("910b", "api_options", "==0.26.*"),
]
# Without these the chip races or refuses, which a comparison on a CPU cannot show.
OTHERS = [
    on("910b", "launch_grid", ">=0.13"),
    on("910b", "v1_noise_stream", "<0.26"),
    on("310p", "v1_noise_stream", "<0.27"),
    on("910b", "v2_top_k_top_p", ">=0.17,<0.27"),
]


@pytest.mark.parametrize(("profile", "patch_id"), WRONG_RESULTS + OTHERS)
def test_the_check_reaches_the_patch_and_passes(profile, patch_id):
    failed, calls = on_patched_host(profile, mismatches, patch_id)
    assert calls
    assert not failed


@pytest.mark.parametrize(("profile", "patch_id"), WRONG_RESULTS)
def test_the_check_fails_without_the_patch(profile, patch_id):
    failed, _ = on_patched_host(profile, mismatches, patch_id, without=[patch_id])
    assert failed
