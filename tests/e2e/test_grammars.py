"""Grammars and thinking budgets in a real engine, as a server's handlers see them.

This file is also the engine's script.
"""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.engines import release_is
from tests.e2e.operating.processes import clean_environment, record_reached_targets

THINK, END_THINK, EOS = 997, 998, 999
# The model counts 8, 9, 10, 11, 8, and goes from 3 to `</think>`. The second end token is 6.
END, PHRASE = 6, 500
_FIVE_WORDS = {"regex": r"(w\d\d\d){5}"}


def _answering(last, grammar, **options):
    return [END_THINK, last], {"structured_outputs": grammar, **options}


REQUESTS = {
    "twice": _answering(8, {"grammar": 'root ::= "w009"\nroot ::= "w010"'}),
    # Guidance cannot read the tiny tokenizer.
    "needs guidance": _answering(8, {"json": {"type": "integer", "multipleOf": 5}}),
    "empty": _answering(8, {"json": ""}),
    "second end": _answering(4, _FIVE_WORDS),
    "stop id": _answering(8, _FIVE_WORDS, stop_token_ids=[10]),
    "ends with the second": _answering(4, {"choice": ["w005"]}),
    "ignore_eos": _answering(8, {"choice": ["w009"]}, ignore_eos=True),
    "ruled out": _answering(8, {"choice": ["w009"]}, allowed_token_ids=[20]),
    "ruled out later": _answering(8, {"choice": ["w009w010"]}, allowed_token_ids=[9], n=2),
    "closes itself": ([THINK, 1], {"thinking_token_budget": 6, "ignore_eos": True}),
    "must be closed": ([THINK, 8], {"thinking_token_budget": 2}),
    "last": _answering(8, {"choice": ["w009w010"]}),
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grammars")
    command, root = [sys.executable, "-m", __name__, folder], Path(__file__).parents[2]
    subprocess.run(command, cwd=root, env=clean_environment(), check=True, timeout=600)
    return json.loads((folder / "answers.json").read_text())


@pytest.mark.parametrize(("name", "banned"), [("second end", END), ("stop id", 10)])
def test_an_end_token_cannot_cut_the_answer_short(answers, name, banned):
    (*words, last), finish = answers[name]
    assert (len(words), finish) == (5, "stop")
    assert not {banned, END, EOS} & set(words)
    assert last in (banned, END, EOS)


def test_any_end_token_may_end_a_complete_answer(answers):
    assert answers["ends with the second"] == [[5, END], "stop"]


def test_with_ignore_eos_the_text_goes_on_after_the_grammar(answers):
    tokens, finish = answers["ignore_eos"]
    assert (tokens[:2], len(tokens), finish) == ([9, EOS], 12, "length")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("twice", "defines the rule root twice"),
        ("needs guidance", "guidance back end cannot start"),
        ("empty", "structured_outputs"),
        ("ruled out", "allowed_token_ids"),
        ("ruled out later", "allowed_token_ids"),
    ],
)
def test_a_clients_mistake_is_refused_with_the_cause(answers, name, cause):
    assert answers[name][0] == "refused"
    assert cause in answers[name][1]


def test_the_engine_goes_on_and_keeps_no_refused_request(answers):
    assert answers["last"] == [[9, 10, EOS], "stop"]
    assert answers["left"] == 0


@pytest.mark.vllm(">=0.18")
def test_draft_tokens_are_masked_after_a_pause(answers):
    assert answers["paused"] == [[9, 10, 8] * 4, "length"]


@pytest.mark.vllm(">=0.21")
def test_a_budget_forces_its_phrase_only_while_the_model_thinks(answers):
    assert answers["closes itself"][0][:3] == [2, 3, END_THINK]
    assert PHRASE not in answers["closes itself"][0]
    assert answers["must be closed"][0][:3] == [9, PHRASE, END_THINK]


async def _ask(engine, name, prompt, options):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    if grammar := options.get("structured_outputs"):
        options = options | {"structured_outputs": StructuredOutputsParams(**grammar)}
    params = SamplingParams(temperature=0.01, max_tokens=12, **options)
    try:
        outputs = [out async for out in engine.generate({"prompt_token_ids": prompt}, params, name)]
    except Exception as error:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        return "refused" if kinds & {"ValueError", "VLLMClientError"} else "failed", str(error)
    return list(outputs[-1].outputs[0].token_ids), outputs[-1].outputs[0].finish_reason


async def _ask_with_pauses(engine):
    """After a pause none of its tokens is in flight, and vLLM does not fetch its draft tokens."""
    prompt, options = _answering(8, {"regex": "(w009w010w008){4}"})
    answer = asyncio.ensure_future(_ask(engine, "paused", prompt, options))
    while not answer.done():
        await engine.pause_generation(mode="keep", clear_cache=False)
        await asyncio.sleep(0.05)
        await engine.resume_generation()
    return answer.result()


async def _ask_all(arguments):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
    try:
        answers = {
            name: await _ask(engine, name, prompt, options)
            for name, (prompt, options) in REQUESTS.items()
            if "thinking_token_budget" not in options or "reasoning_config" in arguments
        }
        if release_is(">=0.18"):
            answers["paused"] = await _ask_with_pauses(engine)
        return answers | {"left": engine.output_processor.get_num_unfinished_requests()}
    finally:
        engine.shutdown()


def main(folder, patches=True):
    from tests.e2e import suite

    record_reached_targets()
    suite.start_host("910b", "v2" if release_is(">=0.35") else "v1", patches, folder)
    suite.tiny_model.write_all(folder)
    (folder / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END]}))
    drafts = {"method": "eagle", "model": str(folder / "eagle"), "num_speculative_tokens": 3}
    arguments = {"reasoning_parser": "deepseek_r1", "speculative_config": drafts, "max_num_seqs": 2}
    if release_is(">=0.21"):
        from vllm.config import ReasoningConfig

        arguments["reasoning_config"] = ReasoningConfig(
            reasoning_start_str="<think>", reasoning_end_str=f"w{PHRASE}</think>"
        )
    arguments = suite.testbed.engine_arguments(model=str(folder / "model"), **arguments)
    (folder / "answers.json").write_text(json.dumps(asyncio.run(_ask_all(arguments))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
