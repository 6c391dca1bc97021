"""Runs many small cases on one real engine, and compares each answer with the exact one.

The model counts from 0 to 12 and starts again. Its attention takes the mean of the context, so a
logprob changes if one token of the context is lost.
"""

import gc
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import ascend_patches_testbed as testbed
import numpy as np
from ascend_patches_testbed import tiny_model
from safetensors.numpy import load_file, save_file

RING, STATES = 13, tiny_model.STATES
_CONTEXT_WEIGHT, _SCALE, _TOLERANCE, _MAX_IDLE_STEPS = 8, 8, 0.02, 20
_HEAD = np.eye(tiny_model.VOCAB)[(np.arange(STATES) + 1) % RING].T * _SCALE
_SEEDED = {}


@dataclass(frozen=True)
class Ask:
    length: int
    last: int = 0  # the prompt's last token, which decides where EAGLE guesses wrongly
    joins: int = 0
    options: dict = field(default_factory=dict)

    @property
    def prompt(self):
        return [(self.last - back) % RING for back in reversed(range(self.length))]


@dataclass(frozen=True)
class Case:
    asks: list
    events: dict = field(default_factory=dict)  # by step: a function of the engine core
    budget: int | None = None  # the most tokens in a step


def _hidden_after(tokens):
    hidden = np.bincount(tokens, minlength=STATES) * _CONTEXT_WEIGHT / len(tokens)
    hidden[tokens[-1]] += 1
    return hidden / np.linalg.norm(hidden)


def logprobs_after(tokens):
    logits = _HEAD @ _hidden_after(tokens)
    return logits - np.log(np.exp(logits).sum())


def _write_models(folder, drafter_length, layers):
    tiny_model.write_model(folder / "model", layers)
    tiny_model.write_drafter(folder / "eagle")
    file = folder / "model/model.safetensors"
    weights = load_file(file)
    weights["lm_head.weight"][:] = _HEAD / STATES**0.5
    weights["model.layers.0.self_attn.v_proj.weight"][:STATES] = np.eye(STATES)
    weights["model.layers.0.self_attn.o_proj.weight"][:, :STATES] = _CONTEXT_WEIGHT * np.eye(STATES)
    save_file(weights, file)
    file = folder / "eagle/config.json"
    config = json.loads(file.read_text()) | {"max_position_embeddings": drafter_length}
    file.write_text(json.dumps(config))


def _prepare_host(runner):
    """Bring the shared host to where `testbed.start` would leave it."""
    from vllm.model_executor.models import registry
    from vllm_ascend.ascend_config import clear_ascend_config

    os.environ.update(testbed.environment(runner), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    registry._run_in_subprocess = lambda function: function()  # that process would have no chip
    sys.modules["vllm.cumem_allocator"] = None
    clear_ascend_config()
    gc.disable()
    gc.collect = int  # collecting takes most of a start


def _without_numba():
    """It would compile for seconds."""
    from vllm.v1.spec_decode import ngram_proposer

    names = vars(ngram_proposer)
    names.update({name: getattr(value, "py_func", value) for name, value in names.items()})


def faults(cases, drafts=None, model_runner="v1", drafter_length=512, **arguments):
    """For a mocked host. What went wrong, by the case's place in `cases`."""
    from vllm import LLM

    _prepare_host(model_runner)
    stages = arguments.get("pipeline_parallel_size", 1)
    if drafts == "ngram":
        _without_numba()
    with tempfile.TemporaryDirectory() as name:
        _write_models(folder := Path(name), drafter_length, stages)
        if drafts:
            source = {"ngram": {"prompt_lookup_max": 2}, "eagle": {"model": f"{folder}/eagle"}}
            arguments["speculative_config"] = {
                "method": drafts,
                "num_speculative_tokens": 3,
                **source[drafts],
            }
        arguments = {"max_model_len": 64, "async_scheduling": drafts != "ngram", **arguments}
        engine = LLM(f"{folder}/model", **testbed.engine_arguments(**arguments)).llm_engine
    if stages > 1:
        return _faults_of_stages(engine, cases)
    found, place = {}, 0
    while place < len(cases):  # a fault may spoil the engine, so a fork of it goes on from there
        ours, theirs = multiprocessing.Pipe()
        if not (child := os.fork()):
            theirs.send(_first_fault(engine, cases, place))
            os._exit(0)
        theirs.close()
        place, fault = ours.recv()
        os.waitpid(child, 0)
        found |= {place: fault} if fault else {}
        place += 1
    return found


def _faults_of_stages(engine, cases):
    """A fork could not share the workers, so this engine goes on for as long as it lives."""
    found, place = {}, 0
    try:
        while place < len(cases):
            place, fault = _first_fault(engine, cases, place)
            found |= {place: fault} if fault else {}
            if fault and not fault.startswith("AssertionError('wrong"):
                break
            place += 1
    finally:
        engine.engine_core.shutdown()
    return found


class _Lazy(Future):
    """A step's output that is never ready early. With vLLM's thread, no run would repeat."""

    def __init__(self, work, *arguments):
        super().__init__()
        self._work = lambda: work(*arguments)

    def result(self, timeout=None):
        if not self.done():
            self.set_result(self._work())
        return super().result()


def _step(core):
    """As a server does it. In the caller's process, 0.13 never hands the draft tokens on."""
    from vllm.v1.engine import EngineCoreOutputs

    outputs, model_executed = core.step_fn()
    core.post_step(model_executed)
    return (outputs or {}).get(0) or EngineCoreOutputs()


def _first_fault(engine, cases, start):
    core = engine.engine_core.engine_core
    engine.engine_core.get_output = lambda: _step(core)
    core.model_executor.async_output_thread = SimpleNamespace(submit=_Lazy)
    core.structured_output_manager._use_async_grammar_compilation = False
    for place in range(start, len(cases)):
        try:
            _run(engine, core, cases[place], place)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return place, f"{error!r} in {frame.name}: {frame.line}"
    return place, None


def _run(engine, core, case, place):
    asks = {f"{place}.{index}": ask for index, ask in enumerate(case.asks)}
    step, idle, ended, budget = 0, 0, [], core.scheduler.max_num_scheduled_tokens
    core.scheduler.max_num_scheduled_tokens = case.budget or budget
    while asks:
        for name, ask in asks.items():
            if ask.joins == step:
                engine.add_request(name, {"prompt_token_ids": ask.prompt}, _params(ask))
        if step in case.events:
            case.events[step](core)
        outputs = engine.step()
        ended += [(asks.pop(each.request_id), each) for each in outputs if each.finished]
        step, idle = step + 1, 0 if outputs else idle + 1
        assert idle < _MAX_IDLE_STEPS, "never ends"
    while core.batch_queue or core.scheduler.has_requests():
        engine.step()
    core.scheduler.max_num_scheduled_tokens = budget
    for ask, output in ended:
        _judge(ask, output, engine.model_config.max_model_len)


def _params(ask):
    from vllm import PoolingParams, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    if "task" in ask.options:
        return PoolingParams(**ask.options)
    options = {"temperature": 0, "max_tokens": None, "logprobs": 0} | ask.options
    if "regex" in options:
        options["structured_outputs"] = StructuredOutputsParams(regex=options.pop("regex"))
    return SamplingParams(**options)


def _judge(ask, output, limit):
    if "task" in ask.options:
        hidden = _hidden_after(ask.prompt)
        assert np.allclose(output.outputs.data, hidden, atol=0.002), "wrong embedding"
        return
    (answer,) = output.outputs
    if "seed" in ask.options:
        first = _SEEDED.setdefault(repr(ask), list(answer.token_ids))
        assert list(answer.token_ids) == first, "other tokens than at first"
        return
    count = min(ask.options.get("max_tokens", limit), limit - ask.length)
    tokens = ask.prompt + [(ask.last + 1 + place) % RING for place in range(count)]
    assert list(answer.token_ids) == tokens[ask.length :], f"wrong tokens: {answer.token_ids}"
    assert answer.finish_reason == "length"
    if ask.options.get("logprobs", 0) is None:
        return
    rows = list(answer.logprobs)
    if "prompt_logprobs" in ask.options:
        assert len(output.prompt_logprobs) == ask.length, "wrong count of prompt logprobs"
        rows = output.prompt_logprobs[1:] + rows
    assert len(rows) >= count, "too few logprobs"
    for place, row in enumerate(rows, len(tokens) - len(rows)):
        error = row[tokens[place]].logprob - logprobs_after(tokens[:place])[tokens[place]]
        assert abs(error) < _TOLERANCE, f"wrong logprob at {place}, by {error:.2f}"


def reset(core):
    assert core.reset_prefix_cache(True)


def pause(core):
    """As a server does it: the steps under way end before the cache is cleared."""
    core.pause_scheduler("keep", clear_cache=False)
    held, step = [], core.step_fn
    while core.batch_queue:
        held.append(step())
    core.pause_scheduler("keep")
    core.resume_scheduler()
    core.step_fn = lambda: held.pop(0) if held else step()
