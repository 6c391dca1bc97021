"""Cases for vLLM's own front end, with a small tokenizer and no model."""

import asyncio
from types import SimpleNamespace
from typing import Any

import torch

from ascend_patches.features.answers import markers
from ascend_patches.harness import front_end
from ascend_patches.harness.checks import Check, assert_equal, listed
from ascend_patches.harness.driver import call_with
from ascend_patches.harness.front_end import Answering, ids_of, logprob_of


def _params(**options: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(**options)


def _two_stops_in_a_step(device: torch.device) -> None:
    (result,) = Answering(_params(stop=["s", "cat"], logprobs=0)).run([ids_of("▁the ▁cat s s")])
    (answer,) = result.outputs
    assert_equal((answer.text, answer.stop_reason), (" the ", "cat"))
    assert_equal((answer.token_ids, len(answer.logprobs)), (ids_of("▁the ▁cat"), 2))


def _several_end_tokens(device: torch.device) -> None:
    params = _params()
    params.update_from_generation_config({"eos_token_id": [7, 6]}, 7)
    assert_equal(set(getattr(params, "stop_token_ids_set", params.stop_token_ids)), {6})


def _leading_space(device: torch.device) -> None:
    (result,) = Answering(_params(logprobs=1), rivals=ids_of("cat")).run([ids_of("▁cat")])
    (row,) = result.outputs[0].logprobs
    assert_equal([entry.decoded_token for entry in row.values()], [" cat", "cat"])


def _equal_texts(device: torch.device) -> None:
    best, second, chosen = ids_of("<0xE9> <0xEA> <0xEB>")
    (result,) = Answering(_params(logprobs=2), rivals=[best, second]).run([[chosen]])
    (choice,) = front_end.completion_choices([(0, result)], logprobs=2)
    assert_equal(list(choice["logprobs"]["top_logprobs"][0].values()), [logprob_of(best)])


def _split_first_character(device: torch.device) -> None:
    prompt = ids_of("<0xE9> <0xBC> <0xB9> s")
    (result,) = Answering(_params(logprobs=0, prompt_logprobs=0), prompt).run([ids_of("s")])
    (choice,) = front_end.completion_choices([(0, result)], logprobs=0, echo=True)
    assert_equal(choice["logprobs"]["tokens"], ["", "", "鼹", "s", "s"])
    assert_equal(choice["logprobs"]["text_offset"], [0, 0, 0, 1, 2])


def _echo_after_an_abort(device: torch.device) -> None:
    answering = Answering(_params(logprobs=0, prompt_logprobs=0), ids_of("the s"))
    step = answering.step([], "abort")
    step.new_prompt_logprobs_tensors = None
    (result,) = answering.processor.process_outputs([step]).request_outputs
    (choice,) = front_end.completion_choices([(0, result)], logprobs=0, echo=True)
    assert_equal(choice.get("finish_reason"), "abort")
    assert_equal(choice["logprobs"]["token_logprobs"], [None, None])


def _early_abort(device: torch.device) -> None:
    (result,) = Answering(_params()).run([[]], "abort")
    choices = front_end.completion_choices([(0, result)])
    assert_equal([choice["finish_reason"] for choice in choices], ["abort"])


def _marker_among_tokens(device: torch.device) -> None:
    """A real chat route takes an engine, so this holds what its parser would be given."""

    class Tokenizer:
        def get_vocab(self) -> dict[str, int]:
            return {"</think>": 5}

        get_added_vocab = get_vocab

        def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
            return "</think>"

    async def texts() -> list[str]:
        delta = SimpleNamespace(
            index=0, text="a</think>b", token_ids=[4, 5, 6], logprobs=None, finish_reason=None
        )
        request = SimpleNamespace(stop=[], skip_special_tokens=True)
        results = front_end.arriving([SimpleNamespace(outputs=[delta])])
        given = route.chat_completion_stream_generator(request, results, *[Tokenizer()] * 4)
        return [output.text async for result in given for output in result.outputs]

    route = SimpleNamespace(chat_completion_stream_generator=lambda _, results, *rest: results)
    markers.init_chat(lambda *_, **__: None, route, reasoning_parser="any")
    assert_equal(asyncio.run(texts()), ["a", "</think>", "b"])


def _null_top_logprobs(device: torch.device) -> None:
    chat = front_end.api_class("ChatCompletionRequest")
    request = chat(messages=[{"role": "user", "content": "a"}], logprobs=True, top_logprobs=None)
    given = {"max_tokens": 1, "logits_processor_pattern": None}
    defaults = {"presence_penalty": 1.5}
    params = call_with(request.to_sampling_params, **given, default_sampling_params=defaults)
    assert_equal((params.logprobs, params.presence_penalty), (0, 1.5))


_CASES = {
    "stops": {
        "two stop strings in one step": _two_stops_in_a_step,
        "a model with several end tokens": _several_end_tokens,
    },
    "logprob_text": {"a leading space": _leading_space, "tokens with one text": _equal_texts},
    "echoed_prompts": {
        "a first character of three tokens": _split_first_character,
        "an abort before the first token": _echo_after_an_abort,
    },
    "whole_streams": {
        "an abort before the first token": _early_abort,
        "the end of thinking among other tokens": _marker_among_tokens,
    },
    "api_options": {"null top_logprobs, and a default penalty": _null_top_logprobs},
}
CHECKS = {patch_id: Check(listed(cases)) for patch_id, cases in _CASES.items()}
