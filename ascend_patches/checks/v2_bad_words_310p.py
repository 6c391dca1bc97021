from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.checks import machine, reference, scenarios
from ascend_patches.checks.base import Case, Check, call_with
from ascend_patches.checks.driver import Driver
from ascend_patches.checks.reference import Request
from ascend_patches.checks.v2_driver import build_slots


class Sampler310Driver(Driver):
    """The 310P's own V2 sampler. Its runner, not a kernel, keeps the histories."""

    def __init__(self, requests: list[Request], vocab: int, device: torch.device) -> None:
        from vllm_ascend._310p.worker.v2.sampler import Ascend310PSampler
        from vllm_ascend._310p.worker.v2.states import Ascend310PRequestState

        super().__init__(requests, vocab, device)
        self.slots = build_slots(Ascend310PRequestState, self)
        self.sampler = Ascend310PSampler(len(requests), device, vocab, self.slots)
        self.advance([[] for _ in requests])

    def depths(self, request: Request) -> range:
        return range(len(request.drafts) + 1)

    def process(self, logits: torch.Tensor) -> torch.Tensor:
        slots = [self.slots.req_id_to_index[str(index)] for index in range(len(self.requests))]
        mapping = torch.tensor(slots, dtype=torch.int32)
        row_counts = torch.tensor([len(request.drafts) + 1 for request in self.requests])
        depths = [depth for _, depth in self.rows()]
        self.sampler._apply_bad_words(
            logits,
            mapping.repeat_interleave(row_counts).to(self.device),
            mapping.numpy(),
            *torch.tensor([self.inputs(), depths], dtype=torch.int32, device=self.device),
        )
        return logits

    def advance(self, tokens: list[list[int]]) -> None:
        for index, (request, new) in enumerate(zip(self.requests, tokens, strict=True)):
            request.output += new
            self.replace(index, request)

    def replace(self, index: int, request: Request) -> None:
        self.requests[index] = request
        self.slots.remove_request(str(index))
        offered = {
            "req_id": str(index),
            "prompt_len": len(request.prompt),
            "all_token_ids": request.prompt + request.output,
            "num_computed_tokens": 0,
            "max_tokens": self.max_length,
            "sampling_params": machine.sampling_params(request),
        }
        call_with(self.slots.add_request, **offered)
        slot = self.slots.req_id_to_index[str(index)]
        call_with(self.sampler.add_request, req_idx=slot, **offered)
        self.slots.apply_staged_writes()


def _prompt_does_not_count(device: torch.device) -> None:
    request = Request([5], [10, 11], [12], bad_words=[[5, 10, 11, 70], [10, 11, 12, 60]])
    scenarios.compare(Sampler310Driver([request], 128, device), reference.bad_words, torch.float32)


def _cases(device: torch.device) -> Iterator[Case]:
    yield Case("a word that starts in the prompt", partial(_prompt_does_not_count, device))
    rest = (scenarios.censored, reference.bad_words, [torch.float32], device)
    yield from scenarios.cases(Sampler310Driver, *rest)


CHECK = Check(_cases, partial(scenarios.workload, Sampler310Driver, scenarios.censored, 3))
