from types import SimpleNamespace

import pytest

from ascend_patches.features.request_checks import support, values
from ascend_patches.features.request_checks.support import Engine

DEFAULTS = {
    "temperature": 1.0,
    "repetition_penalty": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_tokens": 0,
}
UNSET = "seed logprobs prompt_logprobs logit_bias allowed_token_ids structured_outputs"
V1, V2 = Engine(26), Engine(26, v2=True)


def at_fault(engine, words=(), stops=frozenset([2]), **options):
    params = SimpleNamespace(**DEFAULTS | dict.fromkeys(UNSET.split()) | options)
    objections = [
        *values.to_numbers(params, 2000, 64, 63 if engine.v2 else 64),
        *values.to_ids(params, 2000),
        *values.to_bans(params, words, stops),
        *support.to_options(params, engine),
        *support.to_sizes(params, words, stops, engine),
    ]
    return {name for name, _ in objections}


@pytest.mark.parametrize(
    ("engine", "name", "refused", "served", "others"),
    [
        (V1, "stop_token_ids", [2000], [1999], {"min_tokens": 1}),
        (V1, "stop_token_ids", [-1], [0], {"min_tokens": 1}),
        (V1, "allowed_token_ids", [1.5], [1], {}),
        (V1, "allowed_token_ids", [2], [2, 3], {"min_tokens": 1}),
        (V1, "allowed_token_ids", [3], [3, 4], {"words": [[3], [1, 4]]}),
        (V1, "logprob_token_ids", [2000], [], {}),
        (V1, "logit_bias", {1: float("nan")}, {1: -float("inf")}, {}),
        (V1, "temperature", float("nan"), 0, {}),
        (V1, "repetition_penalty", 1e-300, 1e-3, {}),
        (V1, "seed", 2**64, 2**63, {}),
        (V2, "seed", 2**63, -(2**63), {}),
        (V1, "logprobs", 2001, -1, {}),
        (V1, "max_tokens", 1.5, 10**12, {}),
        (V1, "min_tokens", 65, 64, {}),
        (V2, "allowed_token_ids", range(1025), range(1024), {}),
        (V2, "logit_bias", dict.fromkeys(range(1025), 1), dict.fromkeys(range(1024), 1), {}),
        (V2, "thinking_token_budget", 0, None, {}),
        (Engine(13, drafts=True), "min_p", 0.1, 0, {}),
        (Engine(13, drafts=True, asynchronous=True), "bad_words", ["a"], [], {}),
        (Engine(13, v2=True), "logit_bias", {1: 1}, None, {}),
        (Engine(19, asynchronous=True), "thinking_token_budget", 5, None, {}),
        (Engine(30, v2=True, drafts=True), "logprob_token_ids", [1], None, {}),
        (Engine(27, v2=True, on_310p=True), "top_k", 5, -1, {"temperature": 0}),
        (Engine(30, v2=True, on_310p=True), "logprobs", 0, None, {}),
        (Engine(35, v2=True, on_310p=True), "logprob_token_ids", [1], None, {"min_tokens": 3}),
        (Engine(35, v2=True, on_310p=True), "prompt_logprobs", 0, None, {"logprobs": 0}),
        (Engine(35, True, True, logprobs_mode="raw_logits"), "logprobs", 1, None, {}),
    ],
)
def test_only_the_value_that_cannot_be_served_is_refused(
    engine, name, refused, served, others, mocker
):
    mocker.patch.object(support, "_most_bad_tokens", return_value=1024)
    assert at_fault(engine, **others, **{name: refused}) == {name}
    assert at_fault(engine, **others, **{name: served}) == set()


def test_a_stray_stop_id_is_harmless_without_min_tokens():
    assert at_fault(V1, stop_token_ids=[10**6]) == set()


@pytest.mark.parametrize(("tokens", "faults"), [([0, 7], 0), ([3, -1, 3], 1), ([8, 1], 1)])
def test_a_prompt_holds_only_the_models_tokens(tokens, faults):
    assert len(list(values.to_prompt(tokens, 8))) == faults
