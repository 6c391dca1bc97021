"""The serving classes of the completions and chat routes, fed by a real OutputProcessor."""

import asyncio
import contextlib
import copy
import functools
import itertools
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from ascend_patches_testbed import tiny_model

from ascend_patches.core import runtime
from ascend_patches.features.answers.check import CHECKS
from ascend_patches.harness import front_end
from ascend_patches.harness.driver import CPU, call_with
from ascend_patches.harness.front_end import Answering, api_class, ids_of, logprob_of
from tests.e2e.engines import release_is
from tests.support.patched_host import on_patched_host
from tests.support.real_tokenizers import byte_level

CHAT = {"messages": [{"role": "user", "content": "w008"}]}
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def run_all():
    with tempfile.TemporaryDirectory() as folder:
        tiny_model.write_model(Path(folder))
        found = {}
        for function in SCENARIOS:
            try:
                found[function] = function(folder), ""
            except Exception:
                found[function] = None, traceback.format_exc()
        return found


@functools.cache
def results(patched):
    """One process for all of them, since importing the routes takes seconds."""
    without = [] if patched else ["api_options", "echoed_prompts", "logprob_text", "whole_streams"]
    return on_patched_host("910b", run_all, without=without)


def result_of(function, patched):
    result, error = results(patched)[function]
    assert not error, error
    return result


def fixed_in(release):
    """The fault is there without the patches, before that release."""
    faulty = pytest.param(False, marks=pytest.mark.vllm(f"<{release}"))
    return pytest.mark.parametrize("patched", [True, faulty])


def deltas(steps, reason="length", prompt=(2,), tokenizer=None, **options):
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(output_kind=RequestOutputKind.DELTA, **options)
    return Answering(params, prompt, tokenizer=tokenizer).run(steps, reason)


def model_config(folder, **options):
    from vllm.config import ModelConfig
    from vllm.model_executor.models import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    # vLLM would inspect its own model in a new process.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    return ModelConfig(folder, **options)


@functools.cache
def chat_route(folder, parser):
    from vllm.tokenizers import get_tokenizer

    tokenizer, server = get_tokenizer(folder), mock.Mock(model_config=model_config(folder))
    server.renderer.tokenizer = server.renderer.get_tokenizer.return_value = tokenizer
    route = call_with(
        api_class("OpenAIServingChat"),
        **dict.fromkeys(["openai_serving_render", "online_renderer", "request_logger"]),
        engine_client=server,
        models=server,
        response_role="assistant",
        chat_template=None,
        chat_template_content_format="auto",
        reasoning_parser=parser,
    )
    route.system_fingerprint = None
    return route, tokenizer


def chat_choices(folder, steps, reason="length", parser="deepseek_r1", **body):
    from vllm.reasoning import ReasoningParserManager

    route, tokenizer = chat_route(folder, parser)
    request = api_class("ChatCompletionRequest")(**CHAT, stream=True, **body)
    arriving = front_end.arriving(
        deltas(steps, reason, [8], tokenizer, logprobs=0, stop=request.stop)
    )
    rest = ["id", "model", [], tokenizer, SimpleNamespace()]
    if hasattr(route, "reasoning_parser_cls"):
        rest.append(ReasoningParserManager.get_reasoning_parser(parser)(tokenizer))
    return front_end.choices_of(route.chat_completion_stream_generator(request, arriving, *rest))


@scenario
def thinking_aloud(folder):
    steps = [[tiny_model.THINK], [1], [tiny_model.END_THINK], [2], [3]]
    return [chat_choices(folder, steps, logprobs=True, return_token_ids=x) for x in (False, True)]


@fixed_in("0.31")
def test_a_streamed_chat_has_the_logprobs_of_tokens_that_a_parser_takes(patched):
    plain, with_ids = result_of(thinking_aloud, patched)
    named = [entry["token"] for c in plain if c["logprobs"] for entry in c["logprobs"]["content"]]
    assert (named == ["<think>", "w001", "</think>", "w002", "w003"]) == patched
    assert "".join(choice["delta"].get("content") or "" for choice in plain) == "w002w003"
    assert not any(choice.get("token_ids") for choice in plain)
    assert [t for choice in with_ids for t in choice.get("token_ids") or ()] == [997, 1, 998, 2, 3]


@scenario
def stops_beside_a_marker(folder):
    """The steps and stop strings for which a stream differs from the whole answer."""
    tokens = [tiny_model.THINK, 1, 2, tiny_model.END_THINK, 3, 4]
    said, wrong = tiny_model.text(*tokens), []
    stops = [
        [],
        ["never"],
        ["never, and a long one"],
        ["2</"],
        ["</think>"],
        ["/think>w0"],
        ["03w"],
    ]
    for parser, size, stop in itertools.product(("deepseek_r1", "qwen3"), (1, 2, 3, 6), stops):
        steps = [tokens[at : at + size] for at in range(0, len(tokens), size)]
        (whole,) = deltas([tokens], "length", [8], chat_route(folder, parser)[1], stop=stop)
        text = said.partition(stop[0])[0] if stop else said
        reasoning, _, content = text.removeprefix("<think>").partition("</think>")
        ids, reason = whole.outputs[0].token_ids, whole.outputs[0].finish_reason
        choices = chat_choices(
            folder, steps, parser=parser, stop=stop, logprobs=True, return_token_ids=True
        )
        got = [
            *(
                "".join(c["delta"].get(key) or "" for c in choices)
                for key in ("reasoning", "content")
            ),
            [token for c in choices for token in c.get("token_ids") or ()],
            sum(len(c["logprobs"]["content"]) for c in choices if c["logprobs"]),
            [c["finish_reason"] for c in choices if c["finish_reason"]],
        ]
        if got != [reasoning, content, ids, len(ids), [reason]]:
            wrong.append((parser, size, stop, got))
    return wrong


@pytest.mark.parametrize("patched", [True, False])
def test_a_reasoning_parser_splits_a_stream_as_it_splits_the_whole_text(patched):
    wrong = result_of(stops_beside_a_marker, patched)
    print(*wrong, sep="\n")
    assert (wrong == []) == patched
    assert any(stop == ["/think>w0"] for _, _, stop, _ in wrong) != patched


@scenario
def ended_before_a_token(folder):
    streams = []
    for reason in ("abort", "error"):
        streams.append(front_end.completion_choices((0, r) for r in deltas([[]], reason)))
        streams.append(chat_choices(folder, [[]], reason))
    return [[c.get("finish_reason", next(iter(c))) for c in choices][-1:] for choices in streams]


@fixed_in("0.33")
def test_a_stream_that_ends_before_its_first_token_says_why(patched):
    right, silent = [["abort"], ["abort"], ["error"], ["error"]], [[], [None], [], [None]]
    assert result_of(ended_before_a_token, patched) == (right if patched else silent)


@scenario
def offsets(folder):
    steps, options = [ids_of("cat"), ids_of("s the"), ids_of("cat")], {"logprobs": 0}
    held_back = [deltas(steps, stop="never ever", **options) for _ in range(3)]
    for first, second in zip(*held_back[:2], strict=True):
        second.outputs[0].index = 1
        first.outputs += second.outputs
    pairs = zip(held_back[0], held_back[2], strict=True)
    mixed = [result for pair in pairs for result in enumerate(pair)]
    echoed = deltas(steps, prompt=ids_of("the s"), prompt_logprobs=0, **options)
    found = {}
    for name, choices in {
        "stop": front_end.completion_choices(mixed, 2, n=2, **options),
        "echo": front_end.completion_choices([(0, r) for r in echoed], echo=True, **options),
    }.items():
        for choice in choices:
            found.setdefault((name, choice["index"]), []).extend(choice["logprobs"]["text_offset"])
    return found


@fixed_in("0.32")
def test_streamed_offsets_run_on_for_each_choice(patched):
    right = {("stop", index): [0, 3, 4, 7] for index in range(3)}
    right["echo", 0] = [0, 3, 4, 7, 8, 11]
    found = result_of(offsets, patched)
    assert [found[choice] == right[choice] for choice in right] == [patched] * 4, found


def logprob_texts(tokenizer, text, rivals, flat):
    """Of the prompt, and of an answer that repeats it, with the prompt's logprobs in between."""
    from vllm import SamplingParams

    first, *tokens = tokenizer.encode(f"the{text}", add_special_tokens=False)
    counts = dict.fromkeys(["logprobs", "prompt_logprobs"], len(rivals))
    params = SamplingParams(**counts, flat_logprobs=flat)
    answering = Answering(params, [first, *tokens], rivals, tokenizer)
    result = answering.run([[token] for token in tokens])[-1]
    return [
        "".join(row[token].decoded_token for token, row in zip(tokens, rows, strict=True))
        for rows in (list(result.prompt_logprobs)[1:], result.outputs[0].logprobs)
    ]


@scenario
def characters(folder):
    return {
        text
        for tokenizer in (byte_level(), front_end.small_tokenizer())
        for rivals in ([], tokenizer.encode("龘", add_special_tokens=False))
        for flat in (False, True)
        for text in logprob_texts(tokenizer, "鼹鼠🙂s", rivals, flat)
    }


@pytest.mark.vllm(">=0.14")
@fixed_in("0.20")
def test_the_tokens_of_a_character_join_up_to_it(patched):
    assert (result_of(characters, patched) == {"鼹鼠🙂s"}) == patched


@scenario
def first_characters(folder):
    from vllm import SamplingParams

    found = []
    for tokenizer, flat in itertools.product(
        (byte_level(), front_end.small_tokenizer()), (False, True)
    ):
        prompt = tokenizer.encode("鼹🙂s", add_special_tokens=False)
        prompt = prompt[prompt[0] == ids_of("▁")[0] :]
        params = SamplingParams(logprobs=1, prompt_logprobs=1, flat_logprobs=flat)
        (result,) = Answering(params, prompt, prompt[1:2], tokenizer).run([prompt[-1:]])
        result.prompt_logprobs = [None, *list(result.prompt_logprobs)[1:]]
        request = api_class("CompletionRequest")(prompt=prompt, echo=True, logprobs=1, max_tokens=0)
        respond = front_end.completions_route().request_output_to_completion_response
        response = respond([result], request, "id", 0, "model", tokenizer, SimpleNamespace())
        echoed = response.choices[0].logprobs
        assert echoed.token_logprobs[1:] == list(map(logprob_of, prompt[1:]))
        assert echoed.text_offset == [len("".join(echoed.tokens[:n])) for n in range(len(prompt))]
        found.append("".join(echoed.tokens))
    return found


@scenario
def streamed_echoes(folder):
    passed = 0
    for case in CHECKS["echoed_prompts"].cases(CPU):
        with contextlib.suppress(AssertionError):
            case.run()
            passed += 1
    return passed


@pytest.mark.vllm(">=0.15")
@pytest.mark.parametrize("patched", [True, False])
def test_a_streamed_echo_has_its_first_character_and_survives_an_abort(patched):
    right_in_the_release = int(release_is(">=0.35"))  # it allows for the abort
    assert result_of(streamed_echoes, patched) == (2 if patched else right_in_the_release)


@pytest.mark.vllm(">=0.15")
@pytest.mark.parametrize("patched", [True, False])
def test_a_prompts_first_character_is_whole_among_its_logprobs(patched):
    assert [text == "鼹🙂s" for text in result_of(first_characters, patched)] == [patched] * 4


@scenario
def late_starts(folder):
    """The tokens that have logprobs, and their text, as the start moves through a character."""
    from vllm import SamplingParams

    prompt, found = ids_of("s <0xE9> <0xBC> <0xB9> s"), []
    for start, flat in itertools.product((1, 2) if release_is(">=0.34") else (), (False, True)):
        params = SamplingParams(prompt_logprobs=0, prompt_logprob_start=start, flat_logprobs=flat)
        answering = Answering(params, prompt)
        del answering._unscored[:start]
        (result,) = answering.run([ids_of("s")])
        entries = [entry for row in result.prompt_logprobs for entry in (row or {}).items()]
        assert len(result.prompt_logprobs) == len(prompt)
        assert [token for token, _ in entries] == prompt[1 + start :]
        found.append("".join(score.decoded_token for _, score in entries))
    return found


@pytest.mark.vllm(">=0.34")
@pytest.mark.parametrize("patched", [True, False])
def test_logprobs_that_start_inside_a_character_have_it_whole(patched):
    assert [text == "鼹s" for text in result_of(late_starts, patched)] == [patched] * 4


@scenario
def decodes_at_admission(folder):
    from vllm import SamplingParams

    tokenizer = front_end.small_tokenizer()
    with mock.patch.object(type(tokenizer), "decode") as decode:
        Answering(SamplingParams(prompt_logprobs=0), ids_of("<0xE9> <0xBC>"), tokenizer=tokenizer)
    return decode.call_count


@pytest.mark.vllm(">=0.15")
def test_prompt_logprobs_add_no_decoding_to_an_admission():
    assert result_of(decodes_at_admission, True) == result_of(decodes_at_admission, False)


@scenario
def spaces(folder):
    tokenizers = (byte_level(), front_end.small_tokenizer())
    return [logprob_texts(tokenizer, ' cats "the  cat', [], False) for tokenizer in tokenizers]


@fixed_in("0.26")
def test_a_token_keeps_its_leading_space(patched):
    right = [' cats "the  cat'] * 2
    assert result_of(spaces, patched) == [right, right if patched else ['cats"thecat'] * 2]


@scenario
def equal_texts(folder):
    from vllm import SamplingParams

    tokens = ids_of("<0xE9> <0xEA> <0xEB>")
    (result,) = Answering(SamplingParams(logprobs=2), rivals=tokens[:2]).run([tokens[2:]])
    (choice,) = front_end.completion_choices([(0, result)], logprobs=2)
    return choice["logprobs"]["token_logprobs"], list(
        choice["logprobs"]["top_logprobs"][0].values()
    )


@fixed_in("0.35")
def test_of_tokens_with_one_text_the_most_likely_is_shown(patched):
    best, second, chosen = map(logprob_of, ids_of("<0xE9> <0xEA> <0xEB>"))
    assert result_of(equal_texts, patched) == ([chosen], [best if patched else second])


def params_of(route, defaults=None, **body):
    request = api_class(route)(**(CHAT if "Chat" in route else {"prompt": [8]}), **body)
    known = {"max_tokens": 4, "logits_processor_pattern": None}
    return call_with(request.to_sampling_params, **known, default_sampling_params=defaults or {})


@scenario
def null_max_tokens(folder):
    route, seen = front_end.completions_route(), []

    async def render(request):
        seen.append(request.max_tokens)
        raise LookupError

    route._check_model = route.render_completion_request = render
    for count in (None, 0, 5):
        request = api_class("CompletionRequest")(prompt=[8], max_tokens=count)
        with pytest.raises(LookupError):
            asyncio.run(route.create_completion(request))
    return seen


@fixed_in("0.24")
def test_null_max_tokens_means_the_default(patched):
    assert result_of(null_max_tokens, patched) == [16 if patched else None, 0, 5]


@scenario
def null_top_logprobs(folder):
    chat = functools.partial(params_of, "ChatCompletionRequest", top_logprobs=None)
    return chat(logprobs=True).logprobs, chat(logprobs=False).logprobs


@fixed_in("0.32")
def test_null_top_logprobs_gives_the_chosen_tokens(patched):
    assert result_of(null_top_logprobs, patched) == (0 if patched else None, None)


@scenario
def bad_words(folder):
    found = []
    for words in (["w009"], None, "w009", [9]):
        try:
            found.append(params_of("CompletionRequest", bad_words=words).bad_words)
        except ValueError as error:
            found.append("bad_words" in str(error))
    return found, sum(runtime.errors.values())


@fixed_in("0.26")
def test_completions_take_bad_words(patched):
    (words, _, *refusals), errors = result_of(bad_words, patched)
    assert (words, refusals, errors) == (
        (["w009"], [True] * 2, 0) if patched else ([], [[]] * 2, 0)
    )


@scenario
def penalties(folder):
    Path(folder, "generation_config.json").write_text('{"presence_penalty": 1.5}')
    override, found = {"override_generation_config": {"frequency_penalty": 0.5}}, set()
    for source in ("auto", "vllm"):
        config = model_config(folder, generation_config=source, **override)
        for route in ("CompletionRequest", "ChatCompletionRequest"):
            for body in ({}, {"presence_penalty": 0, "frequency_penalty": None}):
                params = params_of(route, config.get_diff_sampling_param(), **body)
                found.add((source, bool(body), params.presence_penalty, params.frequency_penalty))
    return {case[:2]: case[2:] for case in found}, len(found)


@fixed_in("0.31")
def test_the_servers_penalties_hold_unless_a_request_sets_its_own(patched):
    found, count = result_of(penalties, patched)
    assert count == len(found)  # the two routes agree
    assert found.pop(("auto", False)) == ((1.5, 0.5) if patched else (0, 0))
    assert set(found.values()) == {(0, 0.5) if patched else (0, 0)}


@scenario
def unsent(folder):
    """What the front end raises, how many requests it still holds, and how many it aborts."""
    from vllm import SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.output_processor import RequestOutputCollector
    from vllm.v1.engine.parallel_sampling import ParentRequest
    from vllm.v1.serial_utils import MsgpackEncoder

    async def add(params, send):
        answering, engine = Answering(params), object.__new__(AsyncLLM)
        request, engine.output_processor = answering.request, answering.processor
        call_with(answering.processor.abort_requests, request_ids=["0"], internal=True)
        engine.engine_core = core = mock.AsyncMock(shutdown=mock.Mock())
        core.resources.engine_dead, core.add_request_async.side_effect = False, send
        engine.log_requests, engine.output_handler = False, None
        queue = call_with(RequestOutputCollector, output_kind=params.output_kind, request_id="0")
        parent = None
        if params.n > 1:
            parent = call_with(
                ParentRequest, request=request, request_id="0", sampling_params=params
            )
        try:
            for index in range(params.n):
                child = copy.copy(request)
                if parent:
                    child.request_id, child.sampling_params = parent.get_child_info(index)
                await engine._add_request(child, "", parent, index, queue)
        except BaseException as error:
            aborted = [
                name for call in core.abort_requests_async.await_args_list for name in call.args[0]
            ]
            held = answering.processor.get_num_unfinished_requests()
            return "vllm_xargs" in str(error), held, len(aborted)

    huge = SamplingParams()
    huge.extra_args = {"a": 2**64}
    hang_up = [None, asyncio.CancelledError()]
    return [
        asyncio.run(add(huge, MsgpackEncoder().encode)),
        asyncio.run(add(SamplingParams(n=3), hang_up)),
    ]


@pytest.mark.vllm("<0.32")
@pytest.mark.parametrize("patched", [True, False])
def test_a_request_that_is_not_sent_is_forgotten(patched):
    right, leaked = [(True, 0, 1), (False, 0, 2)], [(False, 1, 0), (False, 2, 0)]
    assert result_of(unsent, patched) == (right if patched else leaked)
