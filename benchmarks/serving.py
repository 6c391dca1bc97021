"""The package's own drivers, on a peer's classes, with requests that go on with real text."""

import functools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch

from ascend_patches.harness import host_memory
from ascend_patches.harness.driver import ROOM, Driver, Find
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1DraftDriver, V1Driver
from ascend_patches.harness.v2 import V2Driver
from benchmarks.harness import assert_same, compare, measure, passages, patch, with_warm_hosts
from benchmarks.peers import Peer
from benchmarks.targets import Result

# vLLM's and vllm-ascend's newest releases, and their last wheels with a V1 sampler.
V2 = {"vllm": "0.35.0", "vllm_ascend": "0.35.0rc1"}
V1 = {"vllm": "0.33.0", "vllm_ascend": "0.26.0rc1"}
LONGEST = 128_000
Options = Callable[[list[int]], dict[str, Any]]
_SAMPLE = "vllm.v1.worker.gpu.sample"
_STATES = {"penalties": "PenaltiesState", "bad_words": "BadWordsState"}
_KEPT = ("apply_logits_processors", "apply_penalties", "_combine_outputs_with_spec_tokens")
_METHODS = {
    "Sampler": _KEPT,
    "RejectionSampler": _KEPT,
    "AscendSampler": ("apply_penalties",),
    "AscendRejectionSampler": ("apply_penalties",),
}


def sized(device: torch.device, **shape: int) -> dict[str, int]:
    """With no GPU, kernels run in the interpreter: enough to see that a benchmark works."""
    most = {"requests": 2, "history": 40, "prompt": 32, "output": 8, "vocab": 500}
    if device.type == "cpu":
        return {key: min(size, most.get(key, size)) for key, size in shape.items()}
    return shape


class Text:
    """Requests, and the passages that they go on with. Drafts are right up to a random point."""

    def __init__(
        self, count: int, prompt: int, output: int, drafts: int, vocab: int, options: Options
    ) -> None:
        self._rng, end = np.random.default_rng(0), prompt + output
        self.requests, self._ahead = [], []
        for passage in passages(count, end + ROOM, vocab):
            ahead = passage[end:].tolist()
            history = (passage[:prompt].tolist(), passage[prompt:end].tolist(), ahead[:drafts])
            self.requests.append(Request(*history, **options(ahead)))
            self._ahead.append(ahead)

    def sample(self, requests: Sequence[Request]) -> list[list[int]]:
        """Return each request's next tokens, and give it new drafts."""
        sampled = []
        gains = self._rng.integers(1, [request.rows + 1 for request in requests]).tolist()
        for request, ahead, gain in zip(requests, self._ahead, gains, strict=False):
            sampled.append(ahead[:gain])
            del ahead[:gain]
            request.drafts = ahead[: len(request.drafts)]
        return sampled


def _served_length(driver: Driver) -> int:
    """One length for every shape, as in a server, so that nothing recompiles."""
    return LONGEST + 2 * ROOM if driver.device.type == "cuda" else driver.max_length


class V1Server(V1Driver):
    """A step under async scheduling: the runner fills in placeholders, then both samplers run."""

    def build(self) -> None:
        self._unfilled: list[tuple[list[int], int, list[int]]] = []
        super().build()

    def schedule(self, sampled: list[list[int]]) -> None:
        outputs = [state.output_token_ids for state in self.states]
        self._unfilled = [(out, len(out), new) for out, new in zip(outputs, sampled, strict=True)]
        self.advance([[-1] * request.rows for request in self.requests])

    def serve(self, logits: torch.Tensor) -> torch.Tensor:
        # Filling placeholders is timed, because our lists take note of each edit.
        for output, first, tokens in self._unfilled:
            output[first:] = tokens
        self._unfilled, count = [], len(self.requests)
        self.process(logits[:count])
        if self.spec_metadata is not None:
            V1DraftDriver.process(self, logits[count:])  # type: ignore[arg-type]
        return logits

    def sit_out(self) -> None:
        """Every request leaves the batch and comes back, as under pipeline parallelism."""
        for state in self.states:
            self.batch.remove_request(state.req_id)
        for state in self.states:
            self.batch.add_request(state)

    def replace_many(self, requests: dict[int, Request]) -> None:
        """`schedule` must follow, to make the step's metadata once for them all."""
        for index in requests:
            self.batch.remove_request(str(index))
        for index, request in sorted(requests.items()):
            self.requests[index] = request
            self.states[index] = self._join(index)

    def finish_all_but_one(self) -> None:
        while len(self.states) > 1:
            self.batch.remove_request(self.states.pop().req_id)
        del self.requests[1:]
        self.batch.condense()
        self.advance([[]])


class LongV1Server(V1Server):
    def build(self) -> None:
        self.max_length = _served_length(self)
        super().build()


class V2Server(V2Driver):
    def __init__(self, operation: str, *arguments: Any) -> None:
        self.state_class = f"{_SAMPLE}.{operation}:{_STATES[operation]}"
        # With no GPU the driver would import vLLM, to spare it pinned memory.
        vars(host_memory)["shared_with"] = host_memory.unpinned
        super().__init__(*arguments)

    def build(self) -> None:
        self.max_length = _served_length(self)
        super().build()

    def joining(self, count: int) -> Callable[[], None]:
        """Return the state's own share of the work when the first `count` requests join."""
        slots = self.input_batch.idx_mapping_np[:count].tolist()
        joiners = list(zip(slots, map(self.params_of, self.requests), strict=False))

        def join() -> None:
            for slot, params in joiners:
                self.sampler.add_request(slot, params)
            self.sampler.apply_staged_writes()

        return join


@functools.cache
def v1_contenders(with_triton: bool = True) -> dict[str, Find]:
    # vLLM's fused CUDA operator does not exist on Ascend, where this function serves.
    in_torch = Peer(**V1).get("vllm._custom_ops:apply_repetition_penalties_torch")
    names = {
        "apply_repetition_penalties": in_torch,
        "MinTokensLogitsProcessor": type(None),
        "build_logitsprocs": lambda *_: None,
        "MultiGroupBlockTable": lambda **_: mock.NonCallableMock(),
        "maybe_create_thinking_budget_state_holder": lambda *_: None,
    }

    def contender(package: str, prefix: str, *patches: str) -> Find:
        peer = Peer(names, _METHODS, **V1)
        plain = peer.get(f"{package}.sample.sampler:{prefix}Sampler")
        rejection = peer.get(f"{package}.sample.rejection_sampler:{prefix}RejectionSampler")
        peer.get("vllm.v1.worker.gpu_input_batch:InputBatch")
        patch(peer, V1["vllm"], *patches)
        own = {"Sampler": plain, "RejectionSampler": lambda _: rejection()}
        return lambda symbol: own.get(symbol.partition(":")[2]) or peer.get(symbol)

    found = {"vllm": contender("vllm.v1", "")}
    if with_triton:  # without it, vllm-ascend calls vLLM's
        found["vllm-ascend"] = contender("vllm_ascend", "Ascend")
    found["ours"] = contender("vllm.v1", "", "v1_penalties", "v1_rejection_penalties")
    return found


@functools.cache
def v2_contenders(operation: str) -> dict[str, Find]:
    launch = f"apply_{operation}"
    theirs = Peer(**V2).get(f"vllm_ascend.worker.v2.sample.{operation}:{launch}")
    ours = Peer(**V2)
    ours.get(f"{_SAMPLE}.{operation}:{_STATES[operation]}")
    patch(ours, V2["vllm"], f"v2_{operation}")
    peers = {"vllm": Peer(**V2), "vllm-ascend": Peer({launch: theirs}, **V2), "ours": ours}
    return {who: peer.get for who, peer in peers.items()}


def v2_text(shape: dict[str, int], options: Options) -> Text:
    prompt = shape["history"] * 4 // 5
    lengths = (prompt, shape["history"] - prompt, shape["drafts"])
    return Text(shape["requests"], *lengths, shape["vocab"], options)


def v2_step(operation: str, options: Options, device: torch.device, **shape: int) -> Result:
    shape = sized(device, **shape)
    fresh = torch.randn(shape["requests"] * (shape["drafts"] + 1), shape["vocab"], device=device)
    logits, timings, results, steps = fresh.clone(), {}, {}, {}
    for who, find in v2_contenders(operation).items():
        text = v2_text(shape, options)
        server = V2Server(operation, text.requests, shape["vocab"], device, find)

        def advance(server: V2Server = server, text: Text = text) -> None:
            server.advance(text.sample(server.requests))

        steps[who] = functools.partial(server.process, logits)
        timings[who] = measure(steps[who], device, advance)
        advance()
        results[who] = server.process(logits.copy_(fresh))[-64:].clone()
    assert_same(results)
    return compare(f"v2_{operation}", shape, with_warm_hosts(timings, steps))
