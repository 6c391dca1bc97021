"""Drives the V1 runner's real batch and samplers: vllm-ascend's, where it is the platform."""

import logging
from itertools import accumulate, count
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import torch

from ascend_patches.harness import host_memory, worker
from ascend_patches.harness.driver import Driver, call_with
from ascend_patches.harness.replacing import replaced
from ascend_patches.harness.request import Request

_BLOCK = 128
_BATCH = "vllm.v1.worker.gpu_input_batch"
_PROCESSORS = "vllm.v1.sample.logits_processor"


class V1Driver(Driver):
    """`process` is the plain sampler's: one row a request, which follows all of its drafts."""

    def build(self) -> None:
        self.sampler = worker.class_in_use(
            "vllm.v1.sample.sampler:Sampler",
            "vllm_ascend.sample.sampler:AscendSampler",
            "vllm_ascend._310p.sample.sampler:AscendSampler310",
        )()
        self.rejection_sampler = worker.class_in_use(
            "vllm.v1.sample.rejection_sampler:RejectionSampler",
            "vllm_ascend.sample.rejection_sampler:AscendRejectionSampler",
            "vllm_ascend._310p.sample.rejection_sampler:AscendRejectionSampler310",
        )(self.sampler)
        with host_memory.unpinned(self.device):
            self.batch = call_with(
                resolve_name(f"{_BATCH}:InputBatch"),
                max_num_reqs=len(self.requests),
                max_model_len=self.max_length,
                max_num_batched_tokens=self.max_length,
                device=self.device,
                pin_memory=False,
                vocab_size=self.vocab,
                block_sizes=[_BLOCK],
                kernel_block_sizes=[_BLOCK],
                max_num_blocks_per_req=[self.max_length // _BLOCK + 1],
                logitsprocs=self._logits_processors(),
            )
        # vllm-ascend's own batch has this, and its runner writes to it.
        self.batch.num_tokens = self.batch.num_tokens_no_spec.copy()
        self.states = [self._join(index) for index in range(len(self.requests))]
        self._prepare_step()

    def depths(self, request: Request) -> range:
        return range(len(request.drafts), request.rows)

    def process(self, logits: torch.Tensor) -> torch.Tensor:
        has_drafts = self.spec_metadata is not None
        with host_memory.unpinned(self.device):
            return self.sampler.apply_logits_processors(logits, self.metadata, has_drafts)

    def step(self, logits: torch.Tensor, draft_probs: torch.Tensor | None = None) -> Any:
        """A whole step, from `step_rows` of logits to the sampler's own output."""
        with host_memory.unpinned(self.device):
            if self.spec_metadata is None:
                return self.sampler(logits, self.metadata)
            return self.rejection_sampler(self.spec_metadata, draft_probs, logits, self.metadata)

    def sample(self, logits: torch.Tensor, draft_probs: Any = None) -> list[list[int]]:
        sampled = self.step(logits, draft_probs).sampled_token_ids.tolist()
        return [[token for token in tokens if token != -1] for tokens in sampled]

    def advance(self, tokens: list[list[int]]) -> None:
        for request, state, new in zip(self.requests, self.states, tokens, strict=True):
            request.output += new
            state.output_token_ids.extend(new)
        self._prepare_step()

    def replace(self, index: int, request: Request) -> None:
        self.replace_all({index: request})

    def replace_all(self, joiners: dict[int, Request]) -> None:
        """As in a runner, the step's metadata is made once, however many join."""
        for index in joiners:
            self.batch.remove_request(self.states[index].req_id)
        for index in sorted(joiners):  # the batch fills its lowest free row first
            self.requests[index] = joiners[index]
            self.states[index] = self._join(index)
        self._prepare_step()

    def finish(self, index: int) -> None:
        """The last request moves into the row, as in a runner."""
        self.batch.remove_request(self.states[index].req_id)
        self.batch.condense()
        self._follow_the_batch()

    def add(self, request: Request) -> None:
        self.requests.append(request)
        self.states.append(self._join(len(self.states)))
        self._prepare_step()

    def swap(self, first: int, second: int) -> None:
        self.batch.swap_states(first, second)
        self._follow_the_batch()

    def _follow_the_batch(self) -> None:
        places = {state.req_id: place for place, state in enumerate(self.states)}
        order = [places[name] for name in self.batch.req_ids]
        self.requests[:] = [self.requests[place] for place in order]
        self.states = [self.states[place] for place in order]
        self._prepare_step()

    def _logits_processors(self) -> Any:
        most_drafts = max(len(request.drafts) for request in self.requests)
        speculation = SimpleNamespace(num_speculative_tokens=most_drafts) if most_drafts else None
        config = SimpleNamespace(
            scheduler_config=SimpleNamespace(max_num_seqs=len(self.requests)),
            speculative_config=speculation,
        )
        build = resolve_name(f"{_PROCESSORS}:build_logitsprocs")
        # It warns of what draft tokens rule out, though the server may have none.
        with replaced(logging.getLogger(_PROCESSORS), "disabled", True):
            return build(config, self.device, False, False)

    def _join(self, index: int) -> Any:
        request, generator = self.requests[index], None
        if request.seed is not None and request.temperature:
            generator = torch.Generator(self.device).manual_seed(request.seed)
        name = next(n for n in map(str, count(index)) if n not in self.batch.req_id_to_index)
        state = call_with(
            resolve_name(f"{_BATCH}:CachedRequestState"),
            req_id=name,
            prompt_token_ids=list(request.prompt),
            output_token_ids=list(request.output),
            sampling_params=self.params_of(request),
            mm_features=[],
            generator=generator,
            block_ids=([],),
            num_computed_tokens=0,
        )
        with host_memory.unpinned(self.device):
            self.batch.add_request(state)
        return state

    def _prepare_step(self) -> None:
        with host_memory.unpinned(self.device):
            self.batch.refresh_metadata()
        self.metadata = self.batch.sampling_metadata
        for scheduled, request in zip(self.batch.spec_token_ids, self.requests, strict=False):
            scheduled[:] = request.drafts
        counts = [len(request.drafts) for request in self.requests]
        ends = list(accumulate(drafts + 1 for drafts in counts))
        self.spec_metadata: Any = None
        if any(counts):
            bonus_rows = [end - 1 for end in ends]
            self.spec_metadata = resolve_name("vllm.v1.spec_decode.metadata:SpecDecodeMetadata")(
                num_draft_tokens=counts,
                draft_token_ids=self.ints([token for r in self.requests for token in r.drafts]),
                cu_num_draft_tokens=self.ints(list(accumulate(counts))),
                cu_num_sampled_tokens=self.ints(ends),
                target_logits_indices=self.ints(sorted(set(range(ends[-1])) - set(bonus_rows))),
                bonus_logits_indices=self.ints(bonus_rows),
                logits_indices=self.ints(range(ends[-1])),
            )


class V1DraftDriver(V1Driver):
    """`process` is the rejection sampler's: one row a draft, which follows those before it."""

    def depths(self, request: Request) -> range:
        return range(len(request.drafts))

    def process(self, logits: torch.Tensor) -> torch.Tensor:
        if self.spec_metadata is None:
            return logits
        process = self.rejection_sampler.apply_logits_processors
        with host_memory.unpinned(self.device):
            return process(logits, self.metadata, self.spec_metadata)
