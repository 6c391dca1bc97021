"""Puts given tokens through vLLM's own `OutputProcessor` and API routes, with no engine."""

import asyncio
import functools
import json
import pkgutil
from collections.abc import AsyncIterator, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.harness.driver import call_with

PIECES = (
    "<unk>",
    "▁",
    "▁the",
    "the",
    "▁cat",
    "cat",
    "s",
    '"',
    *(f"<0x{b:02X}>" for b in range(256)),
)


@functools.cache
def small_tokenizer() -> Any:
    """Like Llama 2's: it starts a text with a space, and spells other characters in bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from vllm.tokenizers.hf import get_cached_tokenizer

    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 0, True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    spaces, first_space = decoders.Replace("▁", " "), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(
        [spaces, decoders.ByteFallback(), decoders.Fuse(), first_space]
    )
    return get_cached_tokenizer(PreTrainedTokenizerFast(tokenizer_object=tokenizer))


def ids_of(pieces: str) -> list[int]:
    return [PIECES.index(piece) for piece in pieces.split()]


def banned_sequences(tokenizer: Any, words: Sequence[str]) -> Any:
    from vllm import SamplingParams

    params = SamplingParams(bad_words=list(words))
    params.update_from_tokenizer(tokenizer)
    return params.bad_words_token_ids


def logprob_of(token: Any) -> Any:
    return -(token + 1) / 1024


class Answering:
    """One request. Every position's top logprobs are those of its `rivals`."""

    def __init__(
        self,
        params: Any,
        prompt: Sequence[int] = (2,),
        rivals: Sequence[int] = (),
        tokenizer: Any = None,
        stream_interval: int = 1,
    ) -> None:
        from vllm.v1.engine import EngineCoreRequest
        from vllm.v1.engine.output_processor import OutputProcessor

        self._params, self._unscored, self._rivals = params, list(prompt[1:]), rivals
        self.processor = call_with(
            OutputProcessor,
            tokenizer=tokenizer or small_tokenizer(),
            log_stats=False,
            collect_stats=False,
            stream_interval=stream_interval,
        )
        required = ("mm_features", "pooling_params", "eos_token_id", "lora_request", "cache_salt")
        self.request = call_with(
            EngineCoreRequest,
            **dict.fromkeys((*required, "data_parallel_rank")),
            request_id="0",
            external_req_id="0",
            prompt_token_ids=list(prompt),
            sampling_params=params,
            arrival_time=0.0,
        )
        self.processor.add_request(self.request, "")

    def run(self, steps: Sequence[Sequence[int]], reason: str = "length") -> list[Any]:
        """The `RequestOutput`s, if the engine sends these tokens and then ends for that reason."""
        outputs = []
        for number, tokens in enumerate(steps, 1):
            step = self.step(tokens, reason if number == len(steps) else None)
            outputs += self.processor.process_outputs([step]).request_outputs
        return outputs

    def step(self, tokens: Sequence[int], reason: str | None = None) -> Any:
        from vllm.v1.engine import EngineCoreOutput, FinishReason
        from vllm.v1.outputs import LogprobsLists, LogprobsTensors

        step = EngineCoreOutput("0", list(tokens))
        step.finish_reason = reason and FinishReason[reason.upper()]
        if tokens and self._params.logprobs is not None:
            step.new_logprobs = LogprobsLists(*self._rows(tokens))
        if self._unscored and self._params.prompt_logprobs is not None:
            rows, self._unscored = self._rows(self._unscored), []
            step.new_prompt_logprobs_tensors = LogprobsTensors(*map(torch.from_numpy, rows))
        return step

    def _rows(self, tokens: Sequence[int]) -> tuple[Any, Any, Any]:
        ids = np.array([[token, *self._rivals] for token in tokens])
        return ids, logprob_of(ids), np.ones(len(ids), int)


def api_class(name: str) -> Any:
    """A request or serving class of the completions route, or of the chat route."""
    is_chat, file = "Chat" in name, "protocol" if name.endswith("Request") else "serving"
    try:
        module = f"{'chat_completion' if is_chat else 'completion'}.{file}"
        return pkgutil.resolve_name(f"vllm.entrypoints.openai.{module}:{name}")
    except ModuleNotFoundError:
        module = file if file == "protocol" else f"serving_{'chat' if is_chat else 'completion'}"
        return pkgutil.resolve_name(f"vllm.entrypoints.openai.{module}:{name}")


def completions_route() -> Any:
    """The real class. What a server would have given it is None."""
    route = api_class("OpenAIServingCompletion")

    def absent(_: Any, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)

    return object.__new__(type("Bare", (route,), {"__getattr__": absent}))


def completion_choices(results: Iterable[tuple[int, Any]], prompts: int = 1, **body: Any) -> Any:
    """Each chunk's choice, as a client reads it. A result comes with its prompt's number."""
    request = api_class("CompletionRequest")(prompt=[2], stream=True, **body)
    given = (request, [{"type": "token"}] * prompts, arriving(results), "id", 0, "model", prompts)
    stream = completions_route().completion_stream_generator
    return choices_of(stream(*given, small_tokenizer(), SimpleNamespace()))


async def arriving(results: Iterable[Any]) -> AsyncIterator[Any]:
    for result in results:
        yield result


def choices_of(stream: AsyncIterator[str]) -> list[Any]:
    async def read() -> list[Any]:
        return [json.loads(line[6:]) async for line in stream if "[DONE]" not in line]

    return [choice for chunk in asyncio.run(read()) for choice in chunk.get("choices", [chunk])]
