"""The V2 runner on a real model, with slots reused and requests preempted."""

import pytest

from tests.e2e.engine import (
    assert_requests_reached,
    assert_requests_were_preempted,
    changed_by,
    request,
    run_engine,
)

pytestmark = pytest.mark.vllm(">=0.26")

# Three requests for two slots. Each grows to two blocks, and there are three to share.
ENGINE = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 2,
    "num_gpu_blocks_override": 4,  # vLLM keeps one for itself
    "enable_prefix_caching": False,
}
REQUESTS = [
    request(
        "The capital of Italy is Rome. The capital of Spain is Madrid. The capital of Germany is "
        "Berlin. As everyone knows, the capital of France is",
        max_tokens=6,
        bad_words=["Paris", "The capital of"],
    ),
    request(
        "one two " * 14 + "one",
        max_tokens=8,
        repetition_penalty=1.3,
        frequency_penalty=1.5,
        presence_penalty=1.0,
    ),
    # It takes over a slot, and says what that slot's earlier requests could not.
    request("Paris, Paris, Paris, Paris,", max_tokens=3, presence_penalty=0.1),
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return run_engine(folder, ENGINE, REQUESTS, runner="v2", device=None, ablate=True)


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patched")
    return run_engine(
        folder, ENGINE, REQUESTS, runner="v2", device="910b", VLLM_COMPUTE_NANS_IN_LOGITS="1"
    )


def test_bad_words_and_penalties_change_what_the_model_says(original):
    assert changed_by(original, "bad words") == [0]
    assert changed_by(original, "penalties") == [1]


def test_greedy_tokens_equal_those_of_unpatched_vllm(patched, original):
    assert patched.sampler == "vllm.v1.worker.gpu.sample.sampler"
    assert_requests_were_preempted(patched)
    assert patched.tokens == original.tokens


@pytest.mark.parametrize("patch", ["v2_penalties", "v2_bad_words"])
def test_requests_reach_the_patch(patched, patch):
    assert_requests_reached(patched, patch)


def test_nans_are_counted_by_the_patch_and_none_is_invented(patched):
    assert_requests_reached(patched, "v2_libdevice")
    assert patched.counts["vllm:corrupted_requests"] == 0
