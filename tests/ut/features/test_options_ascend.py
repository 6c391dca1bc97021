"""Each patch for a sampling option passes its check, and the named cases fail without it."""

from importlib import metadata

import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ascend_patches.core import runtime
from ascend_patches.harness.checks import check_of
from ascend_patches.harness.driver import CPU
from ascend_patches.patching.process import manager
from tests.support.patched_host import on_patched_host

DRAFT = ", with a draft token"
FAULTS = {
    ("910b", "request_checks"): {
        "refuses {'min_tokens': 1, 'stop_token_ids': [8]}": "<0.29",
        "refuses {'allowed_token_ids': [8]}": "<0.29",
        "refuses {'logprobs': 9}": ">=0.13",
        "serves a seed of any size": ">=0.13",
        "refuses {'bad_words': ['a']}": ">=0.13",
    },
    ("910b", "v1_allowed_tokens"): {
        "a free request takes a vacated row": "<0.31",
        "two requests swap rows": "<0.31",
        "with draft tokens": "<0.18",
    },
    ("910b", "min_tokens"): {
        "V1: too short after a draft token": "<0.17",
        "V1: long enough after a draft token": "<0.31",
        "V1: a finished grammar": "<0.29",
        "V1: a stop id outside the vocabulary": "<0.31",
        "V2: just long enough": ">=0.15,<0.20",
        "V2: a finished grammar": ">=0.25,<0.29",
        "V2: a stop id outside the vocabulary": ">=0.25,<0.31",
    },
    ("910b", "min_tokens_end"): {
        "a finished grammar ends the request": "<0.29",
        "so does the model's length": "<0.29",
    },
    ("310p", "min_tokens"): {
        "V1: a finished grammar": "<0.29",
        "V2: too short to stop": ">=0.35",
        "V2: too short after a draft token": ">=0.35",
    },
    ("910b", "v1_logprobs"): {
        "processed_logprobs at temperature 0.5": "<0.31",
        "raw_logits at temperature 0" + DRAFT: "<0.31",
        "raw_logprobs at temperature 0.5" + DRAFT: "<0.14",
        "draft tokens' logprobs reach the scheduler": ">=0.14,<0.19",
        "chosen ids beside the best tokens": ">=0.20,<0.31",
        "chosen ids beside the best tokens" + DRAFT: ">=0.20,<0.31",
        "a prompt's logits": "<0.26",
    },
    ("910b", "v2_logprobs"): {
        "chosen ids" + DRAFT: "==0.26.*",
        "vllm-ascend's own ranks": ">=0.25,<0.31",
        "a prompt of one token, padded with draft tokens": ">=0.25",
        "a prompt's last token, padded with draft tokens": ">=0.25",
    },
    ("310p", "v2_logprobs"): {"ranks count from 1": ">=0.35"},
    ("310p", "v2_logprobs_310p"): {
        "raw_logits": ">=0.35",
        "processed_logprobs": ">=0.35",
        "processed_logits" + DRAFT: ">=0.35",
        "chosen ids beside the best tokens": ">=0.35",
        "chosen ids beside the best tokens" + DRAFT: ">=0.35",
    },
    ("310p", "v2_forced_tokens_310p"): {
        "a spent budget": ">=0.35",
        "a budget that a draft token spends": ">=0.35",
        "a trace": ">=0.35",
        "a trace with draft tokens": ">=0.35",
    },
    **{
        (chip, "draft_options"): {
            "a bias that accepts draft tokens": "<0.31",
            "min_p that rejects one": "<0.31",
        }
        for chip in ("910b", "310p")
    },
    ("910b", "v1_thinking_budget"): {
        "the budget is spent": ">=0.21,<0.27",
        "draft tokens spend the budget": ">=0.21,<0.27",
    },
    ("910b", "real_tokens"): {
        "V1: every token is banned" + DRAFT: "<0.31",
        "V1: a row of NaN" + DRAFT: "<0.31,!=0.23.*",
    },
    ("310p", "real_tokens"): {"V1: every token is banned": ">=0.26,<0.31"},
    ("910b", "v1_draft_bounds"): {"with enable_async_exponential": "<0.25"},
    ("910b", "v1_reduce_sample"): {
        "greedy, in the last shard": ">=0.20,<0.30",
        "logprobs": ">=0.20,<0.30",
        "top-k above a shard's width": ">=0.20,<0.30",
        "top-k beside an unused slot": ">=0.20,<0.30",
    },
    ("310p", "v1_reduce_sample"): {"top-k, in the last shard": ">=0.20,<0.30"},
    ("910b", "v2_fp32_logits"): {"a small bias": "==0.26.*", "a low temperature": "==0.26.*"},
    ("910b", "v1_seeded_prefill"): {
        "a prompt in three steps": "<0.31",
        "noise drawn ahead": "<0.25",
    },
    ("310p", "v2_seeded_prefill_310p"): {
        "a prompt in three steps": ">=0.35",
        "beside draft tokens": ">=0.35",
        "a preempted request": ">=0.35",
    },
    ("910b", "v2_seeded_drafts"): {"right, wrong and no drafts": ">=0.25"},
    ("310p", "v1_seeded_prefill"): {"a preempted request": "<0.31"},
    ("910b", "v1_grammar_rows"): {"a grammar beside a free request": "<0.14"},
    ("910b", "grammar_after_reasoning"): {
        "a draft token ends the reasoning": "<0.25",
        "the grammar goes on from that step": "<0.26",
        "the next step is already scheduled": "<0.14",
    },
    ("910b", "v1_async_history"): {"a custom logits processor sees it": "<0.31"},
}


def failures(patch_id, only=None):
    """The cases that fail, with their errors, and how often the patch was reached."""
    from ascend_patches_testbed.npu import generators

    generators._OFFSET_OF_A_DRAW = 12  # as in torch_npu before it took the GPU's 4
    patch = next(patch for patch in manager().patches if patch.id == patch_id)
    failed = {}
    for case in check_of(patch).cases(CPU):
        if only is None or case.name in only:
            try:
                case.run()
            except Exception as error:
                failed[case.name] = repr(error)
    return failed, runtime.calls[patch_id]


def pytest_generate_tests(metafunc):
    release = Version(Version(metadata.version("vllm-ascend")).base_version)
    here = {
        key: {name for name, span in cases.items() if release in SpecifierSet(span)}
        for key, cases in FAULTS.items()
    }
    rows = [pytest.param(*key, names, id="-".join(key)) for key, names in here.items() if names]
    metafunc.parametrize(("profile", "patch_id", "faults"), rows)


def test_the_faults_are_there_without_the_patch_and_gone_with_it(profile, patch_id, faults):
    failed, _ = on_patched_host(profile, failures, patch_id, faults, without=[patch_id])
    assert failed.keys() == faults
    failed, calls = on_patched_host(profile, failures, patch_id)
    assert failed == {}
    assert calls
