"""A V2 step's penalties and bad words, through vLLM's state classes, with real pinned memory."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from benchmarks.harness import assert_same, compare, measure, passages, patch, with_warm_hosts
from benchmarks.peers import Peer

VLLM, ASCEND = "0.35.0", "0.35.0rc1"
_SAMPLE = "vllm.v1.worker.gpu.sample"
_STATES = {"penalties": "PenaltiesState", "bad_words": "BadWordsState"}


@functools.cache
def _state_classes(operation: str) -> dict[str, Any]:
    symbol, launch = f"{_SAMPLE}.{operation}:{_STATES[operation]}", f"apply_{operation}"
    theirs = Peer(vllm=VLLM, vllm_ascend=ASCEND).get(
        f"vllm_ascend.worker.v2.sample.{operation}:{launch}"
    )
    classes = {
        "vllm": Peer(vllm=VLLM).get(symbol),
        "vllm-ascend": Peer({launch: theirs}, vllm=VLLM).get(symbol),
    }
    ours = Peer(vllm=VLLM)
    classes["ours"] = ours.get(symbol)
    patch(ours, VLLM, f"v2_{operation}")
    return classes


@functools.cache
def _vllm() -> Peer:
    return Peer(vllm=VLLM)


@functools.lru_cache(maxsize=1)
def _slots(count: int, length: int, device: torch.device) -> dict[str, Any]:
    """Histories and lengths in pinned host memory, and the totals on the device, as in vLLM."""
    staged, backed = (
        _vllm().get(f"vllm.v1.worker.gpu.buffer_utils:{name}")
        for name in ("StagedWriteTensor", "UvaBackedTensor")
    )
    return {
        "all_token_ids": staged((count, length), torch.int32, device, uva_instead_of_gpu=True),
        "total_len": staged(count, torch.int32, device),
        "prompt_len": backed(count, torch.int32),
        "prefill_len": backed(count, torch.int32),
    }


class _Batch:
    """Requests that go on with their passages; their drafts are right up to a random point."""

    def __init__(self, state_class: Any, shape: dict[str, int], device: torch.device) -> None:
        count, self.drafts, history = shape["requests"], shape["drafts"], shape["history"]
        self.device, self.rng = device, np.random.default_rng(0)
        # One size for every shape, as in a server, so that nothing recompiles.
        size = (1024, 131_072 + 1024) if device.type == "cuda" else (count, history + 1024)
        self.slots = SimpleNamespace(
            **_slots(*size, device), device=device, max_num_reqs=count, vocab_size=shape["vocab"]
        )
        self.text = np.stack(passages(count, history + 1024, shape["vocab"]))
        self.totals = np.full(count, history)
        self.state = state_class(None, self.slots)
        self.slots.all_token_ids._uva_buf.np[:count, :history] = self.text[:, :history]
        self.slots.prompt_len.np[:], self.slots.prefill_len.np[:] = history * 4 // 5, history
        self.slots.prompt_len.copy_to_uva()
        self.slots.prefill_len.copy_to_uva()
        self.slots.total_len.gpu.fill_(history)
        self.params = [self._params(passage) for passage in self.text]
        self.admit(count)
        self.mapping = np.arange(count)
        self.advance(0)

    def _params(self, passage: Any) -> Any:
        starts, lengths = self.rng.integers(len(passage) - 4, size=64), self.rng.integers(1, 5, 64)
        return SimpleNamespace(
            repetition_penalty=1.1,
            frequency_penalty=0.2,
            presence_penalty=0.3,
            bad_words_token_ids=[
                passage[start : start + length].tolist()
                for start, length in zip(starts, lengths, strict=True)
            ],
        )

    def admit(self, count: int) -> None:
        for slot in range(count):
            self.state.add_request(slot, self.params[slot])
        self.state.apply_staged_writes()

    def advance(self, least: int = 1) -> None:
        count, rows = len(self.mapping), self.drafts + 1
        gained = self.rng.integers(1, rows + 1, count) * least
        ahead = np.take_along_axis(self.text, self.totals[:, None] + np.arange(rows), 1)
        self._commit(self._tensor(ahead, torch.int64), self._tensor(gained))
        self.totals += gained
        inputs = np.take_along_axis(self.text, self.totals[:, None] - 1 + np.arange(rows), 1)
        self.context = SimpleNamespace(
            expanded_idx_mapping=self._tensor(self.mapping.repeat(rows), torch.int64),
            idx_mapping_np=self.mapping,
            input_ids=self._tensor(inputs.ravel()),
            expanded_local_pos=self._tensor(np.tile(np.arange(rows), count)),
        )

    def _commit(self, sampled: torch.Tensor, gained: torch.Tensor) -> None:
        """vLLM's own update. It is the same for every contender, and is not timed."""
        _vllm().get("vllm.v1.worker.gpu.input_batch:post_update")(
            idx_mapping=self._tensor(self.mapping, torch.int64),
            num_computed_tokens=torch.zeros_like(gained),
            last_sampled_tokens=torch.zeros_like(sampled),
            output_bin_counts=getattr(self.state, "output_bin_counts", None),
            sampled_tokens=sampled,
            num_sampled=gained,
            num_rejected=torch.zeros_like(gained),
            query_start_loc=None,
            all_token_ids=self.slots.all_token_ids.gpu,
            total_len=self.slots.total_len.gpu,
        )

    def _tensor(self, values: Any, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


def step(operation: str, device: torch.device, **shape: int) -> dict[str, Any]:
    rows = shape["requests"] * (shape["drafts"] + 1)
    fresh = torch.randn(rows, shape["vocab"], device=device)
    logits, timings, results, steps = fresh.clone(), {}, {}, {}
    for who, state_class in _state_classes(operation).items():
        batch = _Batch(state_class, shape, device)
        steps[who] = lambda batch=batch: batch.state.apply(logits, batch.context)
        timings[who] = measure(steps[who], device, batch.advance)
        batch.advance()
        results[who] = batch.state.apply(logits.copy_(fresh), batch.context)[-64:].clone()
    assert_same(results)
    return compare(f"v2_{operation}", shape, with_warm_hosts(timings, steps))


def admission(device: torch.device, **shape: int) -> dict[str, Any]:
    """What the penalties pay once, when requests join."""
    timings, steps = {}, {}
    for who in ("vllm", "ours"):
        batch = _Batch(_state_classes("penalties")[who], shape, device)
        steps[who] = functools.partial(batch.admit, shape["requests"])
        timings[who] = measure(steps[who], device)
    return compare("v2_admission", shape, with_warm_hosts(timings, steps))
