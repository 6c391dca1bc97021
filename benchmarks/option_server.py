"""vLLM's own front end, wire, engine core and scheduler in one thread, with no model."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from string import ascii_lowercase
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import zmq
import zmq.asyncio

from ascend_patches.harness.driver import call_with
from ascend_patches.harness.replacing import replaced
from benchmarks.option_cases import END_OF_THOUGHT, FIRST_WORD, PROMPT, SPECIAL, THINK, Options, ids

_BLOCK, _LENGTH = 128, 32_768
_ARCHITECTURE = "BenchmarkForCausalLM"
_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"  # in a byte-level tokenizer
_STATISTICS = {"log_stats": True, "collect_stats": True}  # as a server has by default
REASONING = SimpleNamespace(
    enabled=True,
    reasoning_start_token_ids=[THINK],
    reasoning_end_token_ids=[END_OF_THOUGHT],
    natural_reasoning_end_token_ids=[END_OF_THOUGHT],
)


def _merges() -> Iterator[tuple[str, str]]:
    stems = [_SPACE, *ascii_lowercase]
    for stem in stems:
        for letter in ascii_lowercase:
            stems.append(stem + letter)
            yield stem, letter


def _write_tokenizer(path: Path, vocabulary: int) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    merges = list(islice(_merges(), vocabulary - FIRST_WORD))
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, count())), merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.save(str(path))


def configure(folder: Path, vocabulary: int, requests: int) -> Any:
    """The configuration of a model with no weights, whose files go into the folder."""
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig
    from vllm.model_executor.models import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.tokenizers import cached_tokenizer_from_config

    _write_tokenizer(folder / "tokenizer.json", vocabulary)
    files = {
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[1]},
        "config": {
            "model_type": "llama",
            "architectures": [_ARCHITECTURE],
            "vocab_size": vocabulary,
            "eos_token_id": 1,
            "max_position_embeddings": _LENGTH,
            "torch_dtype": "float16",
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    # vLLM would inspect a model of its own in a new process, which takes many seconds.
    ModelRegistry.register_model(_ARCHITECTURE, LlamaForCausalLM)
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config = call_with(
        ModelConfig, model=str(folder), dtype="float16", enable_trace_replay=True
    )
    cached_tokenizer_from_config(model_config=config.model_config)
    vars(config)["reasoning_config"] = REASONING
    config.structured_outputs_config.reasoning_parser = "deepseek_r1"
    config.cache_config.num_gpu_blocks = 1 + requests * _LENGTH // _BLOCK
    config.cache_config.enable_prefix_caching = False
    vars(config.scheduler_config).update(
        async_scheduling=False,
        max_num_seqs=requests,
        max_num_batched_tokens=requests * _LENGTH,
        max_num_scheduled_tokens=requests * _LENGTH,
    )
    return config


def _kv_cache(blocks: int) -> Any:
    from vllm.v1 import kv_cache_interface as cache
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    shape = {"block_size": _BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float16}
    if hasattr(cache, "KVCacheGroupSpec"):
        group = cache.KVCacheGroupSpec(["0"], cache.FullAttentionSpec(**shape))
    else:
        manager = cache.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        group = cache.KVCacheGroup({"0": cache.AttentionSpec(**shape)}, manager, _BLOCK)
    return cache.KVCacheConfig(blocks, [], [group])


def _engine_core(config: Any) -> Any:
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCoreProc
    from vllm.v1.structured_output import StructuredOutputManager

    core = object.__new__(EngineCoreProc)
    core._reject_add_in_shutdown = core._reject_add_while_paused = lambda _: False
    core.vllm_config, core.mm_receiver_cache, core.prefix_hash_config = config, None, None
    kv_cache_utils.init_none_hash(sha256)
    core.request_block_hasher = kv_cache_utils.get_request_block_hasher(_BLOCK, sha256)
    core.structured_output_manager = grammars = StructuredOutputManager(config)
    grammars._use_async_grammar_compilation = False  # so that an admission includes it
    core.scheduler = call_with(
        Scheduler,
        vllm_config=config,
        kv_cache_config=_kv_cache(config.cache_config.num_gpu_blocks),
        structured_output_manager=grammars,
        block_size=_BLOCK,
        **_STATISTICS,
    )
    return core


def _rendered(tokens: list[int]) -> Options:
    return {"type": "token", "prompt_token_ids": tokens}


class _Client:
    """Sends a request as vLLM's client does, and takes it in as the engine core's threads do."""

    resources = SimpleNamespace(engine_dead=False)
    core_engines, engine_ranks_managed = (), (0,)

    def __init__(self, core: Any) -> None:
        from vllm.v1.engine import EngineCoreRequest, EngineCoreRequestType, core_client
        from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

        self.core, self._add = core, EngineCoreRequestType.ADD
        self._pack = getattr(core_client, "_with_packed_prompt", lambda request: request)
        self._encoder, self._decoder = MsgpackEncoder(), MsgpackDecoder(EngineCoreRequest)
        # Within the process, which costs less than vLLM's own socket between two.
        context = zmq.Context.instance()
        self._receiver = context.socket(zmq.PAIR)
        self._receiver.bind("inproc://requests")
        self._sender = zmq.asyncio.Context(context).socket(zmq.PAIR)
        self._sender.connect("inproc://requests")

    async def get_supported_tasks_async(self) -> tuple[str]:
        return ("generate",)

    async def add_request_async(self, request: Any) -> None:
        message = (self._add.value, *self._encoder.encode(self._pack(request)))
        await self._sender.send_multipart(message, copy=False)
        _, *frames = self._receiver.recv_multipart(copy=False)
        received = self._decoder.decode(frames)
        self.core._handle_client_request(self._add, self.core.preprocess_add_request(received))

    async def abort_requests_async(self, names: list[str]) -> None:
        self.core.abort_requests(names)

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        """There is no process to end."""


class Server:
    """Its methods need a running event loop, and never wait for it."""

    def __init__(self, config: Any) -> None:
        from vllm.v1.engine.async_llm import AsyncLLM
        from vllm.v1.engine.core_client import EngineCoreClient

        client = _Client(_engine_core(config))
        with (
            replaced(EngineCoreClient, "make_async_mp_client", lambda *args, **kwargs: client),
            replaced(AsyncLLM, "_run_output_handler", lambda _: None),
        ):
            self.llm = AsyncLLM(config, None, log_stats=True, log_requests=False)
        self.llm.output_handler = asyncio.Future()  # `step` does its work
        self._scheduler, self._names = client.core.scheduler, map(str, count())
        self._waiting: list[Any] = []

    async def warm_up(self) -> None:
        """The package's front end waits for its first question to the engine."""
        from vllm import SamplingParams

        await self.llm.add_request("first", _rendered([0]), SamplingParams())
        await self.llm.abort("first")

    @contextmanager
    def admitting(self, options: Options, streamed: bool = False) -> Iterator[Any]:
        """Give a function that takes a request from a client's values to the scheduler's queue."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        kind = RequestOutputKind.DELTA if streamed else RequestOutputKind.FINAL_ONLY
        fields = {"temperature": 0.0, "max_tokens": 10_000, "output_kind": kind}
        if "skip_clone" in SamplingParams.__struct_fields__:
            fields["skip_clone"] = True  # as the HTTP server sets it
        fields |= options
        prompt = _rendered(fields.pop("prompt", [*ids(PROMPT - 1), END_OF_THOUGHT]))
        make_grammar = fields.pop("structured_outputs", lambda: None)

        def admit() -> None:
            params = SamplingParams(**fields, structured_outputs=make_grammar())
            answer = self.llm.generate(prompt, params, next(self._names))
            first_output = answer.asend(None)
            first_output.send(None)  # it runs until it waits for the engine
            self._waiting.append((answer, first_output))

        try:
            yield admit
        finally:
            self.hang_up()

    def hang_up(self) -> None:
        for _, first_output in self._waiting:
            try:
                first_output.throw(asyncio.CancelledError)
            except asyncio.CancelledError:
                continue
        self._waiting.clear()
        self._scheduler.schedule()  # it forgets the requests that have ended
        assert not self._scheduler.requests

    @contextmanager
    def stepping(self, options: Options, requests: int) -> Iterator[Any]:
        """Give a function that does a step without its worker, up to the answers' text."""
        from vllm.v1.metrics.stats import IterationStats
        from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

        scheduler, outputs = self._scheduler, self.llm.output_processor
        logprobs, has_index = None, "req_id_to_index" in ModelRunnerOutput.__annotations__
        if width := options.get("logprobs") or len(options.get("logprob_token_ids", ())):
            tokens = np.array([[FIRST_WORD, *ids(width)]] * requests)
            logprobs = LogprobsLists(tokens, -tokens.astype(np.float32), np.ones(requests, int))

        def step() -> None:
            scheduled = scheduler.schedule()
            scheduler.get_grammar_bitmask(scheduled)
            names = list(scheduled.num_scheduled_tokens)
            assert len(names) == requests, "a request has ended"
            result = ModelRunnerOutput(
                req_ids=names,
                **({"req_id_to_index": dict(zip(names, count()))} if has_index else {}),
                sampled_token_ids=[[FIRST_WORD] for _ in names],
                logprobs=logprobs,
                prompt_logprobs_dict={},
                pooler_output=[],
            )
            sent = scheduler.update_from_output(scheduled, result)[0]
            outputs.process_outputs(sent.outputs, sent.timestamp, IterationStats())
            for queue in queues:
                queue.output = None  # the client has read it

        with self.admitting(options) as admit:
            for _ in range(requests):
                admit()
            queues = [state.queue for state in outputs.request_states.values()]
            yield step
