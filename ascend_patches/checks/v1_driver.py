"""Drives the V1 runner's real batch and samplers: vllm-ascend's, where it is the platform."""

import importlib
from itertools import accumulate
from typing import Any

import torch

from ascend_patches.checks import host_memory, machine
from ascend_patches.checks.base import call_with
from ascend_patches.checks.driver import Driver
from ascend_patches.checks.reference import Request

_BLOCK = 128


class V1Driver(Driver):
    """The plain sampler: one row a request, which follows all of its drafts."""

    def __init__(
        self, requests: list[Request], vocab: int, device: torch.device, **params: Any
    ) -> None:
        from vllm.v1.worker.gpu_input_batch import InputBatch

        super().__init__(requests, vocab, device)
        self.sampler, self.rejection_sampler = _samplers()
        with host_memory.unpinned(device):
            self.batch = call_with(
                InputBatch,
                max_num_reqs=len(requests),
                max_model_len=self.max_length,
                max_num_batched_tokens=self.max_length,
                device=device,
                pin_memory=False,
                vocab_size=vocab,
                block_sizes=[_BLOCK],
                kernel_block_sizes=[_BLOCK],
                max_num_blocks_per_req=[self.max_length // _BLOCK + 1],
            )
        self._params = params
        self.states = [self._join(index) for index in range(len(requests))]
        self._prepare_step()

    def depths(self, request: Request) -> range:
        return range(len(request.drafts), len(request.drafts) + 1)

    def process(self, logits: torch.Tensor) -> torch.Tensor:
        has_drafts = self.spec_metadata is not None
        with host_memory.unpinned(self.device):
            return self.sampler.apply_logits_processors(logits, self.metadata, has_drafts)

    def advance(self, tokens: list[list[int]]) -> None:
        for request, state, new in zip(self.requests, self.states, tokens, strict=True):
            request.output += new
            state.output_token_ids.extend(new)
        self._prepare_step()

    def replace(self, index: int, request: Request) -> None:
        self.batch.remove_request(str(index))
        self.requests[index] = request
        self.states[index] = self._join(index)
        self._prepare_step()

    def _join(self, index: int) -> Any:
        from vllm.v1.worker.gpu_input_batch import CachedRequestState

        request = self.requests[index]
        state = call_with(
            CachedRequestState,
            req_id=str(index),
            prompt_token_ids=list(request.prompt),
            output_token_ids=list(request.output),
            sampling_params=machine.sampling_params(request, **self._params),
            mm_features=[],
            generator=None,
            block_ids=([],),
            num_computed_tokens=0,
        )
        self.batch.add_request(state)
        return state

    def _prepare_step(self) -> None:
        from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

        with host_memory.unpinned(self.device):
            self.batch.refresh_metadata()
        self.metadata = self.batch.sampling_metadata
        for scheduled, request in zip(self.batch.spec_token_ids, self.requests, strict=False):
            scheduled[:] = request.drafts
        counts = [len(request.drafts) for request in self.requests]
        ends = list(accumulate(count + 1 for count in counts))
        fields = {
            "draft_token_ids": [token for request in self.requests for token in request.drafts],
            "cu_num_draft_tokens": list(accumulate(counts)),
            "cu_num_sampled_tokens": ends,
            "target_logits_indices": sorted(set(range(ends[-1])) - {end - 1 for end in ends}),
            "bonus_logits_indices": [end - 1 for end in ends],
            "logits_indices": range(ends[-1]),
        }
        tensors = {
            k: torch.tensor(v, dtype=torch.int32, device=self.device) for k, v in fields.items()
        }
        self.spec_metadata: Any = (
            SpecDecodeMetadata(num_draft_tokens=counts, **tensors) if any(counts) else None
        )


class V1DraftDriver(V1Driver):
    """The rejection sampler: one row a draft, which follows the drafts before it."""

    def depths(self, request: Request) -> range:
        return range(len(request.drafts))

    def process(self, logits: torch.Tensor) -> torch.Tensor:
        if self.spec_metadata is None:
            return logits
        process = self.rejection_sampler.apply_logits_processors
        with host_memory.unpinned(self.device):
            return process(logits, self.metadata, self.spec_metadata)


def _samplers() -> tuple[Any, Any]:
    from vllm.v1.sample.rejection_sampler import RejectionSampler
    from vllm.v1.sample.sampler import Sampler

    plain, rejection = Sampler, RejectionSampler
    if machine.is_ascend():
        plain = importlib.import_module("vllm_ascend.sample.sampler").AscendSampler
        module = importlib.import_module("vllm_ascend.sample.rejection_sampler")
        rejection = getattr(module, "AscendRejectionSampler", rejection)
        plain = machine.on_this_chip("sampler:AscendSampler310", plain)
        rejection = machine.on_this_chip("rejection_sampler:AscendRejectionSampler310", rejection)
    sampler = plain()
    return sampler, rejection(sampler)
