"""A whole V1 penalties step under async scheduling: the runner's edits, then the samplers."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.features.history import v1 as history
from benchmarks.harness import assert_same, compare, measure, passages, patch
from benchmarks.peers import Peer

VLLM, ASCEND = "0.33.0", "0.26.0rc1"
_KEPT = ("apply_logits_processors", "apply_penalties", "_combine_outputs_with_spec_tokens")
_METHODS = {
    "Sampler": _KEPT,
    "RejectionSampler": _KEPT,
    "AscendSampler": ("apply_penalties",),
    "AscendRejectionSampler": ("apply_penalties",),
}
_PROMPT = 1024


@functools.cache
def _samplers(with_triton: bool) -> dict[str, tuple[Any, Any]]:
    # vLLM's fused CUDA operator does not exist on Ascend, where this function serves.
    in_torch = Peer(vllm=VLLM).get("vllm._custom_ops:apply_repetition_penalties_torch")
    names = {"apply_repetition_penalties": in_torch, "MinTokensLogitsProcessor": type(None)}

    def pair(package: str, prefix: str = "") -> tuple[Peer, tuple[Any, Any]]:
        peer = Peer(names, _METHODS, vllm=VLLM, vllm_ascend=ASCEND)
        plain = peer.get(f"{package}.sample.sampler:{prefix}Sampler")
        rejection = peer.get(f"{package}.sample.rejection_sampler:{prefix}RejectionSampler")
        return peer, (plain(), rejection())

    found = {"vllm": pair("vllm.v1")[1]}
    if with_triton:  # without it, vllm-ascend calls vLLM's
        found["vllm-ascend"] = pair("vllm_ascend", "Ascend")[1]
    peer, found["ours"] = pair("vllm.v1")
    patch(peer, VLLM, "v1_penalties", "v1_rejection_penalties")
    return found


class _Batch:
    def __init__(self, who: str, samplers: Any, shape: dict[str, int], device: Any) -> None:
        count, self.drafts, end = shape["requests"], shape["drafts"], _PROMPT + shape["output"]
        self.plain, self.rejection = samplers
        self.rng = np.random.default_rng(0)
        self.text = passages(count, end + 1024, shape["vocab"])
        self.outputs = [self._output(passage, end, who == "ours") for passage in self.text]
        prompts = np.stack([passage[:_PROMPT] for passage in self.text])
        self.metadata = SimpleNamespace(
            no_penalties=False,
            prompt_token_ids=torch.tensor(prompts, dtype=torch.int64, device=device),
            repetition_penalties=torch.full((count,), 1.1, device=device),
            frequency_penalties=torch.full((count,), 0.2, device=device),
            presence_penalties=torch.full((count,), 0.3, device=device),
            output_token_ids=self.outputs,
            spec_token_ids=[[] for _ in range(count)],
            bad_words_token_ids={},
            allowed_token_ids_mask=None,
            thinking_budget_state_holder=None,
            logitsprocs=SimpleNamespace(non_argmax_invariant=[]),
        )
        self.spec = SimpleNamespace(num_draft_tokens=[self.drafts] * count)

    @staticmethod
    def _output(passage: Any, end: int, patched: bool) -> list[int]:
        request = SimpleNamespace(
            prompt_token_ids=passage[:_PROMPT].tolist(),
            output_token_ids=passage[_PROMPT:end].tolist(),
            sampling_params=SimpleNamespace(
                repetition_penalty=1.1, frequency_penalty=0.2, presence_penalty=0.3
            ),
        )
        if patched:
            history.add_request(lambda *_: None, None, request)
        return request.output_token_ids

    def advance(self) -> None:
        self.sampled = []
        gains = self.rng.integers(1, self.drafts + 2, len(self.text))
        for passage, output, drafts, gain in zip(
            self.text, self.outputs, self.metadata.spec_token_ids, gains, strict=True
        ):
            ahead = passage[_PROMPT + len(output) :][: gain + self.drafts].tolist()
            self.sampled.append((output, len(output), ahead[:gain]))
            drafts[:] = ahead[gain:]
            output.extend([-1] * (self.drafts + 1))

    def step(self, logits: torch.Tensor) -> torch.Tensor:
        # Filling placeholders is timed, because our lists take note of each edit.
        for output, first, tokens in self.sampled:
            output[first:] = tokens
        count = len(self.outputs)
        self.plain.apply_logits_processors(logits[:count], self.metadata, bool(self.drafts))
        if self.drafts:
            self.rejection.apply_logits_processors(logits[count:], self.metadata, self.spec)
        return logits


def step(device: torch.device, **shape: int) -> dict[str, Any]:
    fresh = torch.randn(shape["requests"] * (shape["drafts"] + 1), shape["vocab"], device=device)
    logits, timings, results = fresh.clone(), {}, {}
    for who, samplers in _samplers(device.type == "cuda").items():
        batch = _Batch(who, samplers, shape, device)
        batch.advance()
        results[who] = batch.step(logits.copy_(fresh))[-64:].clone()
        # A peer's step takes up to seconds.
        blocks = 25 if who == "ours" else 5
        timings[who] = measure(
            functools.partial(batch.step, logits),
            device,
            batch.advance,
            blocks,
            1,
            lead=0,
        )
    assert_same(results)
    return compare(f"v1_penalties_{device.type}", shape, timings)
