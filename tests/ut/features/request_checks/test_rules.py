from types import SimpleNamespace

import numpy as np
import pytest
from packaging.version import Version

from ascend_patches.core.facts import Facts
from ascend_patches.core.profiles import PROFILES
from ascend_patches.features.request_checks import support, values

DEFAULTS = {
    "n": 1,
    "temperature": 1.0,
    "repetition_penalty": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_tokens": 0,
}
UNSET = "seed logprobs prompt_logprobs logit_bias allowed_token_ids structured_outputs"


def on(release, chip="910b", **ways):
    version = Version(f"0.{release}.0")
    return support.Engine(Facts(version, PROFILES[chip], version), **ways)


def params_with(**options):
    return SimpleNamespace(**DEFAULTS | dict.fromkeys(UNSET.split()) | options)


V1, V2 = on(26), on(26, v2=True)


def at_fault(engine, words=(), stops=frozenset([2]), **options):
    params = params_with(**options)
    errors = [
        *values.in_options(params, 2000),
        *values.in_bias_ids(params, 2000),
        *values.in_bans(params, words, stops),
        *support.in_options(params, engine),
        *support.in_sizes(params, words, stops, engine),
    ]
    return {name for name, _ in errors}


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
        (V1, "logit_bias", {1: -1e39, 2: 1e39}, {np.int64(1): np.float32(2)}, {}),
        (V1, "logit_bias", {1: 1, 2: float("inf")}, {1: 3e38, 2: 3e38}, {}),
        (V1, "logit_bias", {1: -float("inf"), 2: float("nan")}, {1: -1e39}, {}),
        (V1, "logit_bias", {1: "1"}, {1: True}, {}),
        (V1, "logit_bias", {1: 10**400}, {1: 10**38}, {}),
        (V1, "logit_bias", {2000: 1}, {1999: 1}, {}),
        (V1, "seed", 1.5, 2**64, {}),
        (V1, "logprobs", 2001, -1, {}),
        (V1, "max_tokens", 1.5, 10**12, {}),
        (V2, "allowed_token_ids", range(1025), range(1024), {}),
        (V2, "logit_bias", dict.fromkeys(range(1025), 1), dict.fromkeys(range(1024), 1), {}),
        (V2, "thinking_token_budget", 0, None, {}),
        (on(17, v2=True, drafts=True), "min_p", 0.1, 0, {}),
        (on(13, drafts=True, asynchronous=True), "bad_words", ["a"], [], {}),
        (on(13, v2=True), "logit_bias", {1: 1}, None, {}),
        (on(19, asynchronous=True), "thinking_token_budget", 5, None, {}),
        (on(30, v2=True, drafts=True), "logprob_token_ids", [1], None, {}),
        (on(27, "310p", v2=True), "temperature", 1.0, 0, {}),
        (on(30, "310p", v2=True), "logprobs", 0, None, {}),
        (on(30, "310p", v2=True), "structured_outputs", object(), None, {}),
        (on(35, "310p", v2=True, processed=True), "trace_decode_token_ids", [1], None, {}),
    ],
)
def test_only_the_value_that_cannot_be_served_is_refused(
    engine, name, refused, served, others, mocker
):
    mocker.patch.object(support.spelling, "limits", return_value=(128, 1024))
    assert at_fault(engine, **others, **{name: refused}) == {name}
    assert at_fault(engine, **others, **{name: served}) == set()


@pytest.mark.parametrize(
    ("seed", "n", "bits", "is_kept"),
    [
        (2**63 - 1, 1, 63, True),
        (2**63 - 1, 2, 63, False),
        (2**64 - 1, 1, 64, True),
        (2**64, 1, 64, False),
        (-(2**63), 1, 63, True),
        (-(2**63) - 1, 1, 64, False),
    ],
)
def test_only_a_number_that_the_worker_cannot_hold_is_changed(seed, n, bits, is_kept):
    params = params_with(seed=seed, n=n, min_tokens=2**40, max_tokens=2**41)
    values.bring_in_range(params, 64, bits)
    assert params.seed == seed if is_kept else 0 <= params.seed < 2**62
    assert params.min_tokens == 64 <= params.max_tokens < 2**31


def test_a_stray_stop_id_is_harmless_without_min_tokens():
    assert at_fault(V1, stop_token_ids=[10**6]) == set()


@pytest.mark.parametrize(("tokens", "faults"), [([0, 7], 0), ([3, -1, 3], 1), ([8, 1], 1)])
def test_a_prompt_holds_only_the_models_tokens(tokens, faults):
    for form in (list, np.array):
        assert len(list(values.in_tokens("prompt", form(tokens), 8))) == faults


@pytest.mark.parametrize("length", [1, values.MANY - 1, values.MANY])
def test_short_and_long_lists_of_ids_meet_the_same_rule(length):
    def faults(last):
        return len(list(values.in_tokens("prompt", [3] * (length - 1) + [last], 8)))

    assert [faults(sound) for sound in (0, 7, np.int64(7), True)] == [0] * 4
    strays = (8, -1, 2**32, 2**70, np.int64(8), 1.0, "1", None)
    assert [faults(stray) for stray in strays] == [1] * len(strays)


@pytest.mark.parametrize(
    ("ways", "name", "refused"),
    [
        ({"drafts": True}, "logit_bias", []),
        ({"v2": True, "drafts": True}, "logit_bias", range(13, 25)),
        ({"drafts": True}, "thinking_token_budget", range(13, 21)),
        ({"asynchronous": True}, "thinking_token_budget", range(13, 21)),
        ({"asynchronous": True, "drafts": True}, "bad_words", [13]),
        ({"v2": True}, "min_tokens", [13, 14]),
        ({"v2": True}, "bad_words", range(13, 17)),
        ({"v2": True}, "thinking_token_budget", range(13, 28)),
        ({"v2": True, "drafts": True}, "logprob_token_ids", [*range(13, 26), *range(27, 34)]),
        ({"v2": True, "chip": "310p"}, "temperature", [27]),
        ({"v2": True, "chip": "310p"}, "structured_outputs", range(27, 35)),
        ({"v2": True, "chip": "310p"}, "prompt_logprobs", range(27, 35)),
        ({"v2": True, "chip": "310p"}, "seed", []),
        ({"v2": True, "chip": "310p", "processed": True}, "logprobs", range(27, 35)),
    ],
)
def test_an_option_is_refused_only_on_the_releases_that_lack_it(ways, name, refused):
    params = params_with(**{name: 2})
    errors = {n: dict(support.in_options(params, on(n, **ways))) for n in range(13, 36)}
    assert [release for release in errors if name in errors[release]] == list(refused)


@pytest.mark.parametrize(
    ("release", "name", "advice"),
    [
        (27, "temperature", "Set it to 0, or serve with VLLM_USE_V2_MODEL_RUNNER=0"),
        (30, "prompt_logprobs", "Leave it out, or serve with VLLM_USE_V2_MODEL_RUNNER=0"),
        (34, "prompt_logprobs", "Leave it out"),
        (35, "trace_decode_token_ids", "Leave it out, or serve with --logprobs-mode raw_logprobs"),
    ],
)
def test_a_refusals_advice_can_be_followed_on_that_release(release, name, advice):
    engine = on(release, "310p", v2=True, processed=release == 35)
    errors = dict(support.in_options(params_with(**{name: 1}), engine))
    assert errors[name].rpartition(". ")[2] == advice
