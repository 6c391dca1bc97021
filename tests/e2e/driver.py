"""Runs batches on an engine in a forked process, and starts another when one dies."""

import collections
import contextlib
import multiprocessing
import os
import signal
import traceback
from concurrent.futures import Future

from tests.e2e.engines import release_is
from tests.e2e.requests import Answer, Completion

TIMEOUT_S = 240
MAX_IDLE_STEPS = 1000


class DiedError(Exception):
    """The engine raised an error, ended or hung."""


class NotStartedError(Exception):
    """The engine refused its settings."""


class EngineProcess:
    def __init__(self, arguments):
        self._arguments = arguments
        self._process = None

    def run(self, requests, pause=None):
        """The answers, and how far each of vLLM's counters rose."""
        if self._process is None:
            self._connection, theirs = multiprocessing.Pipe()
            fork = multiprocessing.get_context("fork")
            self._process = fork.Process(
                target=_serve, args=(self._arguments, theirs, self._connection)
            )
            self._process.start()
            theirs.close()
        try:
            self._connection.send((requests, pause))
            if not self._connection.poll(TIMEOUT_S):
                raise DiedError("it hangs")
            result = self._connection.recv()
            if isinstance(result, Exception):
                raise result
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | ConnectionError):
                raise DiedError("its process ended") from None
            raise
        return result

    def close(self):
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.join()
            self._process = None


def _serve(arguments, connection, parents_end):
    parents_end.close()
    os.setpgid(0, 0)  # so that its workers end with it
    from vllm import LLM

    llm = None
    try:
        while True:
            requests, pause = connection.recv()
            llm = llm or LLM(**arguments)
            before = _counters(llm)
            answers = _generate(llm.llm_engine, requests, pause)
            connection.send((answers, _counters(llm) - before))
    except Exception as error:
        if llm is None and isinstance(error, ValueError | NotImplementedError):
            connection.send(NotStartedError(str(error)))
        else:
            frames = traceback.extract_tb(error.__traceback__)[:-4:-1]
            places = ", ".join(f"{'/'.join(f.filename.split('/')[-3:])}:{f.lineno}" for f in frames)
            connection.send(DiedError(f"{repr(error)[:400]} at {places}"))
    finally:
        os.killpg(0, signal.SIGKILL)


def _counters(llm):
    counts = collections.Counter()
    for metric in llm.get_metrics():
        counts[metric.name] += getattr(metric, "value", 0)
    return counts


class _Compiler:
    """Takes a fixed number of steps for a grammar. With vLLM's threads, no run would repeat."""

    steps = 2

    def __init__(self):
        self.jobs = []

    def submit(self, function, *arguments):
        self.jobs.append((self.steps, future := Future(), function, arguments))
        return future

    def step(self):
        self.jobs = [(left - 1, *job) for left, *job in self.jobs if left]
        for _, future, function, arguments in (job for job in self.jobs if not job[0]):
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)


def _switch(worker, patch_ids, on):
    from ascend_patches.patching.process import manager

    for patch_id in patch_ids:
        manager().resume(patch_id) if on else manager().suspend(patch_id, "disabled", "by a test")


def _step_in_pause(engine, pause, step, unpatched):
    """Note the tokens that this step draws, which async scheduling delivers later."""
    core = engine.engine_core.engine_core
    if step == pause.steps[0]:
        core.collective_rpc(_switch, args=(pause.patch_ids, False))
    known = [(each, each.num_output_tokens) for each in core.scheduler.requests.values()]
    outputs = engine.step()
    for each, before in known:
        after = each.num_output_tokens + each.num_output_placeholders
        unpatched[int(each.request_id.split("-")[1])].update(range(before, after))
    if step == pause.steps[-1]:
        core.collective_rpc(_switch, args=(pause.patch_ids, True))
    return outputs


def _generate(engine, requests, pause):
    compiler = engine.engine_core.engine_core.structured_output_manager.executor = _Compiler()
    unpatched = collections.defaultdict(set)
    waiting = sorted(enumerate(requests), key=lambda entry: entry[1].joins)
    batch, answers, step, idle = os.urandom(4).hex(), {}, 0, 0
    while len(answers) < len(requests):
        if waiting and not engine.has_unfinished_requests():
            step = max(step, waiting[0][1].joins)
        while waiting and waiting[0][1].joins <= step:
            index, request = waiting.pop(0)
            if refusal := _add(engine, f"{batch}-{index}", request):
                answers[index] = refusal
        if engine.has_unfinished_requests():
            is_paused = pause and step in pause.steps
            outputs = _step_in_pause(engine, pause, step, unpatched) if is_paused else engine.step()
            if release_is("<0.14"):  # only its server fetches the draft tokens after a step
                engine.engine_core.engine_core.post_step(model_executed=True)
            compiler.step()
            for output in outputs:
                if output.finished:
                    index = int(output.request_id.partition("-")[2])
                    answers[index] = _answer(output, frozenset(unpatched[index]))
            step, idle = step + 1, 0 if outputs else idle + 1
        elif not waiting and len(answers) < len(requests):
            raise RuntimeError("a request was dropped without an answer")
        if idle > MAX_IDLE_STEPS:
            raise TimeoutError("a request never ends")
    return [answers[index] for index in range(len(requests))]


def _add(engine, request_id, request):
    """The answer, if the request is refused."""
    from vllm import sampling_params

    options = dict(request.options, output_kind=sampling_params.RequestOutputKind.FINAL_ONLY)
    try:
        for name, kind in [
            ("structured_outputs", "StructuredOutputsParams"),
            ("repetition_detection", "RepetitionDetectionParams"),
        ]:
            if name in options:
                options[name] = getattr(sampling_params, kind)(**options[name])
        prompt = {"prompt_token_ids": request.prompt}
        engine.add_request(request_id, prompt, sampling_params.SamplingParams(**options))
    except Exception as error:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        has_cause = kinds & {"ValueError", "VLLMClientError"} and str(error)
        return Answer(refusal=repr(error), server_error=not has_cause)
    return None


def _answer(output, unpatched):
    completions = [
        Completion(
            list(each.token_ids),
            each.finish_reason,
            each.text,
            _plain(each.logprobs),
            flat=type(each.logprobs).__name__ == "FlatLogprobs",
            unpatched=unpatched,
        )
        for each in output.outputs
    ]
    scores = getattr(output, "prompt_token_id_logprobs", None)
    return Answer(completions, _plain(output.prompt_logprobs), scores)


def _plain(logprobs):
    return logprobs and [
        row and {token: (entry.logprob, entry.rank) for token, entry in row.items()}
        for row in logprobs
    ]
