import contextlib
import os
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ascend_patches.core import runtime
from ascend_patches.features.request_checks import rules, support, values
from ascend_patches.features.request_checks.check import submit
from ascend_patches.harness.front_end import banned_sequences, small_tokenizer
from ascend_patches.harness.request import Request
from ascend_patches.harness.v2 import v2_driver
from ascend_patches.patching.process import manager
from ascend_patches.server import refusals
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


def served_prompts(tokens):
    served = []
    for token in tokens:
        with contextlib.suppress(Exception):
            served.append(submit([1, token]).prompt_token_ids[1])
    return served


def test_only_a_prompt_of_the_models_tokens_is_served():
    assert on_patched_host("910b", served_prompts, [0, 7, -1, 8, 1.0, 1.5, "1"]) == [0, 7]


def verdicts_on_sizes(room):
    """For each size, whether the V2 sampler takes it, and whether the front end does."""
    banned_sequences(small_tokenizer(), ["cat"])
    verdicts = []
    for extra in (0, 1):
        for request in (
            Request(allowed_token_ids=list(range(1024 + extra))),
            Request(logit_bias=dict.fromkeys(range(1024 + extra), 1.0)),
            Request(min_tokens=1, stop_token_ids=list(range(128 + extra))),
            Request(bad_words=[[1]] * (128 * room + extra)),
            Request(bad_words=[[1] * (1024 * room + extra)]),
        ):
            stops = set(request.stop_token_ids or ())
            engine = support.Engine(manager().facts, v2=True)
            params = SimpleNamespace(**vars(request))
            passes = not list(support.in_sizes(params, request.bad_words, stops, engine))
            try:
                v2_driver([request], 2000, torch.device("cpu"))
            except ValueError:
                verdicts.append((False, passes))
            else:
                verdicts.append((True, passes))
    return verdicts


@pytest.mark.vllm_ascend("==0.26.*")
@pytest.mark.parametrize(("without", "room"), [([], 3), (["bad_word_spelling"], 1)])
def test_the_front_end_knows_the_v2_samplers_limits(without, room):
    verdicts = on_patched_host("910b", verdicts_on_sizes, room, without=without)
    assert verdicts == [(True, True)] * 5 + [(False, False)] * 5


def start_v2():
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    submit([1])


@pytest.mark.vllm_ascend("==0.18.*")
def test_a_v2_runner_that_cannot_start_is_refused_with_the_cure():
    with pytest.raises(ValueError, match="Unset VLLM_USE_V2_MODEL_RUNNER"):
        on_patched_host("910b", start_v2)


def options_in_use(**options):
    from vllm import SamplingParams

    params = SamplingParams(**options)
    names = "temperature top_k top_p min_p seed n logprobs bad_words repetition_penalty min_tokens"
    return {name for name in [*names.split(), "logprob_token_ids"] if support.uses(params, name)}


@pytest.mark.parametrize(
    ("options", "used"),
    [
        ({}, "temperature"),
        ({"top_k": -1, "bad_words": []}, "temperature"),
        ({"temperature": 0, "seed": 1, "top_k": 5, "top_p": 0.5, "min_p": 0.1}, ""),
        ({"seed": 0, "logprobs": 0, "top_k": 1, "n": 2}, "temperature seed logprobs top_k n"),
    ],
)
def test_a_neutral_value_is_no_use_of_an_option(options, used):
    assert on_patched_host("910b", options_in_use, **options) == set(used.split())


def engine_config(**model):
    return SimpleNamespace(
        additional_config={},
        speculative_config=None,
        scheduler_config=SimpleNamespace(async_scheduling=False),
        model_config=SimpleNamespace(logprobs_mode="raw_logprobs", **model),
    )


def admit_bad_words(words, **options):
    """How many texts were tokenised for each word, or the refusal."""
    from ascend_patches.features.request_checks.check import _processor

    texts, processor = [], _processor()

    def encode(text, add_special_tokens):
        texts.append(text)
        return [ord(letter) % 8 for letter in text]

    tokenizer = mock.MagicMock(encode=encode, max_token_id=7, eos_token_id=2, bos_token_id=1)
    tokenizer.__len__.return_value = 8
    processor.model_config.skip_tokenizer_init = False
    with mock.patch.object(type(processor), "tokenizer", tokenizer, create=True):
        try:
            submit([1], bad_words=words, **options)
        except Exception as error:
            return str(error)
    return [texts.count(word) for word in words]


def test_bad_words_are_tokenised_once_and_checked_from_those_tokens():
    admit = partial(on_patched_host, "910b", admit_bad_words)
    assert admit(["a", "b"], allowed_token_ids=[1, 3]) == [1, 1]
    assert "only tokens that bad_words bans" in admit(["a", "b"], allowed_token_ids=[1, 2])
    assert admit([" "]).startswith("bad_words")


def checks_of_a_stream():
    """How often the options have been checked, after each of two admissions of one object."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    from ascend_patches.features.request_checks.check import _processor

    params, counts = SamplingParams(output_kind=RequestOutputKind.DELTA), []
    client = mock.Mock(vllm_config=_processor().vllm_config)
    with mock.patch.object(values, "in_options", wraps=values.in_options) as check:
        refusals._checking_streams(client)([1], params)
        for _ in range(2):
            with mock.patch("vllm.SamplingParams", return_value=params):
                submit([1])
            counts.append(check.call_count)
    return counts


def test_a_streams_early_check_spares_one_admission_and_no_more():
    assert on_patched_host("910b", checks_of_a_stream) == [1, 2]


def vllms_verdicts_on_long_lists(name):
    from vllm import SamplingParams

    vocabulary = mock.MagicMock(get_vocab_size=lambda: 1000, __len__=lambda _: 1000)
    verdicts = []
    for odd in (999, 1000, -1):
        ids = [0, odd, *range(1, 999)]
        params = SamplingParams(**{name: dict.fromkeys(ids, 1.0) if name == "logit_bias" else ids})
        try:
            getattr(params, f"_validate_{name}")(vocabulary)
            verdicts.append(len(getattr(params, name)))
        except Exception as error:
            verdicts.append("out-of-vocab" in str(error) and "refused")
    return verdicts


@pytest.mark.vllm(">=0.17")
@pytest.mark.parametrize("name", ["allowed_token_ids", "logit_bias"])
def test_vllms_own_checks_of_ids_give_the_same_verdicts(name):
    for without in ([], ["request_checks"]):
        verdicts = on_patched_host("910b", vllms_verdicts_on_long_lists, name, without=without)
        assert verdicts == [1000, "refused", "refused"]


def errors_for_a_custom_processor():
    return list(rules.in_settings(engine_config(logits_processors=["Custom"])))


@pytest.mark.vllm(">=0.35")
def test_a_release_with_no_v1_runner_does_not_advise_it():
    (error,) = on_patched_host("310p", errors_for_a_custom_processor)
    assert error.endswith("Remove --logits-processors.")
