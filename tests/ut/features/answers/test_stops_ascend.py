"""Through vLLM's own OutputProcessor, beside a plain account of where an answer ends."""

import random

import numpy as np
import pytest

from ascend_patches.harness.driver import call_with
from ascend_patches.harness.front_end import Answering, ids_of, logprob_of, small_tokenizer
from tests.support.patched_host import on_patched_host

TEXTS = dict(zip(ids_of('▁the ▁cat cat s "'), (" the", " cat", "cat", "s", '"'), strict=True))
STOPS = ("cat", "at", "t", " cats", "s", "e c", 'he"', "tc", "ss", "the the", "never")


def expected(tokens, reason, stop, min_tokens, include_stop_str_in_output):
    text = ""
    for count, token in enumerate(tokens, 1):
        if (count, reason, include_stop_str_in_output) == (len(tokens), "stop", False):
            break  # an end token has no text
        for letter in TEXTS[token]:
            text += letter
            if count > min_tokens and (found := next(filter(text.endswith, stop), None)):
                kept = text if include_stop_str_in_output else text.removesuffix(found)
                return kept, tokens[:count], "stop", found
    return text, tokens, reason, None


def wrong_answers():
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    rng, wrong = random.Random(0), []
    for _ in range(1500):
        steps = [rng.choices(list(TEXTS), k=rng.randint(1, 4)) for _ in range(rng.randint(1, 4))]
        reason = rng.choice(["stop", "length"])
        options = {
            "stop": rng.sample(STOPS, rng.randint(0, 3)),
            "min_tokens": rng.choice([0, 0, 1, 3, 6]),
            "include_stop_str_in_output": rng.random() < 0.5,
        }
        text, tokens, *ending = expected([t for step in steps for t in step], reason, **options)
        kind, flat = rng.choice(list(RequestOutputKind)), rng.random() < 0.5
        params = SamplingParams(**options, logprobs=0, flat_logprobs=flat, output_kind=kind)
        results = Answering(params, stream_interval=rng.choice([1, 4])).run(steps, reason)
        parts = [result.outputs[0] for result in results][-(kind != RequestOutputKind.DELTA) :]
        if (
            "".join(part.text for part in parts) != text
            or [token for part in parts for token in part.token_ids] != tokens
            or [token for part in parts for row in part.logprobs for token in row] != tokens
            or parts[-1].cumulative_logprob != sum(map(logprob_of, tokens))
            or [parts[-1].finish_reason, parts[-1].stop_reason] != ending
        ):
            wrong.append((steps, reason, options, kind.name))
    return wrong


def test_an_answer_ends_at_its_first_stop_however_its_tokens_arrive():
    assert on_patched_host("910b", wrong_answers) == []


@pytest.mark.vllm("<0.32")
def test_without_the_patch_it_does_not():
    assert on_patched_host("910b", wrong_answers, without=["stops"])


def rows_of_experts():
    from vllm import SamplingParams

    answering = Answering(SamplingParams(stop="cat"))
    step = answering.step(ids_of("▁the ▁cat s s"))
    step.routed_experts = np.arange(4).reshape(4, 1, 1)
    (result,) = answering.processor.process_outputs([step]).request_outputs
    return result.outputs[0].routed_experts.ravel().tolist()


@pytest.mark.vllm(">=0.14")
def test_routed_experts_are_cut_with_their_tokens():
    assert on_patched_host("910b", rows_of_experts) == [0, 1]


def logprobs_in_an_aborts_delta():
    from vllm.sampling_params import RequestOutputKind, SamplingParams
    from vllm.v1.engine.output_processor import RequestOutputCollector

    found = []
    for flat in (False, True):
        kind = RequestOutputKind.DELTA
        answering = Answering(SamplingParams(logprobs=0, flat_logprobs=flat, output_kind=kind))
        processor = answering.processor
        processor.process_outputs([answering.step(ids_of("▁the ▁cat s"))])
        queue = call_with(RequestOutputCollector, output_kind=kind, request_id="0")
        processor.request_states["0"].queue = queue
        call_with(processor.abort_requests, request_ids=["0"], internal=True)
        logprobs = queue.get_nowait().outputs[0].logprobs
        found.append((type(logprobs).__name__, len(logprobs)))
    return found


@pytest.mark.vllm("<0.29")
def test_an_abort_repeats_no_logprob():
    faulty = on_patched_host("910b", logprobs_in_an_aborts_delta, without=["stops"])
    assert faulty == [("list", 3), ("FlatLogprobs", 3)]
    assert on_patched_host("910b", logprobs_in_an_aborts_delta) == [
        ("list", 0),
        ("FlatLogprobs", 0),
    ]


def tokens_that_end_a_request(**options):
    from vllm import SamplingParams
    from vllm.v1.core.sched.utils import check_stop
    from vllm.v1.request import Request

    params = SamplingParams(**options)
    params.stop_token_ids.append(5)
    params.update_from_generation_config({"eos_token_id": [7, 6]}, 7)

    def ends(token):
        request = Request("0", [1], params, None)
        request.append_output_token_ids(token)
        return check_stop(request, 64)

    return list(filter(ends, range(len(small_tokenizer()))))


@pytest.mark.vllm(">=0.35")
def test_each_of_the_models_end_tokens_ends_an_answer_in_the_callers_process():
    assert on_patched_host("910b", tokens_that_end_a_request, without=["stops"]) == [7]
    assert on_patched_host("910b", tokens_that_end_a_request) == [5, 6, 7]
    assert on_patched_host("910b", tokens_that_end_a_request, ignore_eos=True) == [5]
