"""Drives the V2 sampler's real state classes."""

import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.checks import host_memory, machine
from ascend_patches.checks.base import call_with
from ascend_patches.checks.driver import Driver
from ascend_patches.checks.reference import Request


def build_slots(request_state_class: Any, driver: Driver) -> Any:
    """Build a V2 runner's request state, with room for the driver's requests."""
    return call_with(
        request_state_class,
        max_num_reqs=len(driver.requests),
        max_model_len=driver.max_length,
        max_num_batched_tokens=driver.max_length,
        num_speculative_steps=max(len(request.drafts) for request in driver.requests),
        vocab_size=driver.vocab,
        device=driver.device,
        model_dtype=torch.float32,
        cache_draft_logits=False,
    )


class V2Driver(Driver):
    def __init__(
        self, state_class: Any, requests: list[Request], vocab: int, device: torch.device
    ) -> None:
        from vllm.v1.worker.gpu.states import RequestState

        super().__init__(requests, vocab, device)
        with host_memory.shared_with(device):
            self.slots = build_slots(RequestState, self)
            self.state = call_with(state_class, req_states=self.slots, vllm_config=None)
        self._join(range(len(requests)))

    def depths(self, request: Request) -> range:
        return range(len(request.drafts) + 1)

    def process(self, logits: torch.Tensor) -> torch.Tensor:
        getattr(self.state, self._method)(logits, *self._arguments)
        return logits

    def advance(self, tokens: list[list[int]]) -> None:
        from vllm.v1.worker.gpu.input_batch import post_update

        width = max(1, *map(len, tokens))
        call_with(
            post_update,
            idx_mapping=self._ints(self._mapping),
            num_computed_tokens=self.slots.num_computed_tokens.gpu,
            last_sampled_tokens=self.slots.last_sampled_tokens,
            output_bin_counts=self._counts(),
            sampled_tokens=self._ints([new + [0] * (width - len(new)) for new in tokens]).long(),
            num_sampled=self._ints(list(map(len, tokens))),
            num_rejected=self._ints([0] * len(tokens)),
            query_start_loc=self._ints(range(len(tokens) + 1)),
            all_token_ids=self.slots.all_token_ids.gpu,
            total_len=self.slots.total_len.gpu,
        )
        for request, new in zip(self.requests, tokens, strict=True):
            request.output += new
        self._prepare_step()

    def replace(self, index: int, request: Request) -> None:
        self.slots.remove_request(str(index))
        self.requests[index] = request
        self._join(range(index, index + 1))

    def _join(self, indices: range) -> None:
        with host_memory.shared_with(self.device):
            for index in indices:
                request = self.requests[index]
                call_with(
                    self.slots.add_request,
                    req_id=str(index),
                    prompt_len=len(request.prompt),
                    all_token_ids=request.prompt + request.output,
                    num_computed_tokens=0,
                    max_tokens=self.max_length,
                )
                slot = self.slots.req_id_to_index[str(index)]
                self.state.add_request(slot, machine.sampling_params(request))
            self.slots.apply_staged_writes()
            self.state.apply_staged_writes()
        self._prepare_step()

    def _prepare_step(self) -> None:
        slots = [self.slots.req_id_to_index[str(index)] for index in range(len(self.requests))]
        self._mapping = np.array(slots, np.int32)
        row_counts = [len(request.drafts) + 1 for request in self.requests]
        step = {
            "expanded_idx_mapping": self._ints(self._mapping.repeat(row_counts)),
            "idx_mapping_np": self._mapping,
            "input_ids": self._ints(self.inputs()),
            "expanded_local_pos": self._ints([depth for _, depth in self.rows()]),
        }
        names = ("apply", "apply_penalties", "apply_bad_words")
        self._method = next(name for name in names if hasattr(self.state, name))
        wanted = inspect.signature(getattr(self.state, self._method)).parameters
        self._arguments: list[Any] = [*step.values()]
        if self._method == "apply":
            self._arguments = [SimpleNamespace(**step)]
        elif "num_speculative_tokens" in wanted:
            self._arguments.append(max(row_counts))

    def _counts(self) -> torch.Tensor:
        if not hasattr(self.state, "output_bin_counts"):
            shape = (len(self.requests), self.vocab)
            self.state.output_bin_counts = self._ints([]).new_zeros(shape)
        return self.state.output_bin_counts

    def _ints(self, values: Any) -> torch.Tensor:
        return torch.tensor(np.array(values), dtype=torch.int32, device=self.device)
