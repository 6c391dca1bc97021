"""Drives the V2 runner's real request state and samplers: vllm-ascend's, where it has them.

Requests take their slots from the last to the first, as in vLLM.
"""

import inspect
from collections.abc import Sequence
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.harness import host_memory, worker
from ascend_patches.harness.driver import CPU, Driver, call_with
from ascend_patches.harness.request import Request

_GPU, _310P = "vllm.v1.worker.gpu", "vllm_ascend._310p.worker.v2"


class V2Driver(Driver):
    """The whole sampler. `state_class` names one of its states, to build that alone."""

    state_class: str | None = None

    def build(self) -> None:
        self.most_drafts = max(len(request.drafts) for request in self.requests)
        self.settings = {
            "vllm_config": resolve_name("vllm.config:get_current_vllm_config")(),
            "max_num_reqs": len(self.requests),
            "max_model_len": self.max_length,
            "max_num_batched_tokens": max(self.max_length, self.step_rows),
            "num_speculative_steps": self.most_drafts,
            "num_speculative_tokens": self.most_drafts + 1,
            "vocab_size": self.vocab,
            "device": self.device,
            "pin_memory": False,
            "model_dtype": torch.float32,
            "cache_draft_logits": False,
        }
        with host_memory.shared_with(self.device):
            self._build_sampler()
        self._join(range(len(self.requests)))

    def process(self, logits: torch.Tensor) -> torch.Tensor:
        for state, method, arguments in self._state_calls:
            getattr(state, method)(logits, *arguments)
        return logits

    def step(self, logits: torch.Tensor, draft_logits: torch.Tensor | None = None) -> Any:
        """A whole step, to the sampler's own output. `draft_logits` is `[slots, drafts, vocab]`."""
        if not self.input_batch.num_draft_tokens:
            return self.sampler(logits, self.input_batch)
        return self.rejection_sampler(logits, self.input_batch, draft_logits)

    def sample(self, logits: torch.Tensor, draft_logits: Any = None) -> list[list[int]]:
        output = self.step(logits, draft_logits)
        rows = zip(output.sampled_token_ids.tolist(), output.num_sampled.tolist(), strict=True)
        return [tokens[:count] for tokens, count in rows]

    def advance(self, tokens: list[list[int]]) -> None:
        for request, new in zip(self.requests, tokens, strict=True):
            request.output += new
        if worker.is_310p():  # its runner keeps histories on the host
            generators = dict(getattr(self.sampler, "_source_generators", {}))
            self._join(range(len(tokens)))
            getattr(self.sampler, "_source_generators", {}).update(generators)
            return
        width = max(1, *map(len, tokens))
        owner = getattr(self.sampler, "penalties_state", self.sampler)
        if not hasattr(owner, "output_bin_counts"):
            owner.output_bin_counts = self.ints([]).new_zeros(len(tokens), self.vocab)
        call_with(
            resolve_name(f"{_GPU}.input_batch:post_update"),
            idx_mapping=self.input_batch.idx_mapping,
            num_computed_tokens=self.slots.num_computed_tokens.gpu,
            last_sampled_tokens=self.slots.last_sampled_tokens,
            output_bin_counts=owner.output_bin_counts,
            sampled_tokens=self.ints([new + [0] * (width - len(new)) for new in tokens]).long(),
            num_sampled=self.ints(list(map(len, tokens))),
            num_rejected=self.ints([0] * len(tokens)),
            query_start_loc=self.ints(range(len(tokens) + 1)),
            all_token_ids=self.slots.all_token_ids.gpu,
            total_len=self.slots.total_len.gpu,
        )
        self._prepare_step()

    def replace(self, index: int, request: Request) -> None:
        self.replace_all({index: request})

    def replace_all(self, joiners: dict[int, Request]) -> None:
        """As in a runner, the staged writes are applied once, however many join."""
        for index, request in joiners.items():
            self.requests[index] = request
        self._join(list(joiners))

    def _make(self, plain: str, on_ascend: str | None, on_310p: str | None, **more: Any) -> Any:
        kind = worker.class_in_use(plain, on_ascend, on_310p)
        return call_with(kind, **self.settings, **more)

    def _build_sampler(self) -> None:
        states = (f"{_GPU}.states:RequestState", None, f"{_310P}.states:Ascend310PRequestState")
        self.slots = self._make(*states)
        if self.state_class:
            self.sampler = self._make(self.state_class, None, None, req_states=self.slots)
            return
        self.sampler = self._make(
            f"{_GPU}.sample.sampler:Sampler",
            "vllm_ascend.worker.v2.sample.sampler:AscendSampler",
            f"{_310P}.sampler:Ascend310PSampler",
            req_states=self.slots,
        )
        # A real SpeculativeConfig would want a draft model.
        fields = resolve_name("vllm.config:SpeculativeConfig").__dataclass_fields__
        # Some defaults are wrapped in pydantic's Field, which a compiled kernel cannot take.
        defaults = {name: getattr(f.default, "default", f.default) for name, f in fields.items()}
        self.rejection_sampler = self._make(
            f"{_GPU}.spec_decode.rejection_sampler:RejectionSampler",
            None,
            f"{_310P}.rejection_sampler:RejectionSampler310V2",
            sampler=self.sampler,
            spec_config=SimpleNamespace(**defaults | {"num_speculative_tokens": self.most_drafts}),
        )

    def _join(self, indices: Sequence[int]) -> None:
        with host_memory.shared_with(self.device):
            slots = [self._add(str(index), self.requests[index]) for index in indices]
            self._commit(slots)
        self._prepare_step()

    def _add(self, name: str, request: Request) -> int:
        if name in self.slots.req_id_to_index:
            self.slots.remove_request(name)
        tokens = request.prompt + request.output
        offered = {
            "req_id": name,
            "prompt_len": len(request.prompt),
            "all_token_ids": tokens,
            "prefill_token_ids": tokens,
            "num_computed_tokens": len(tokens) - 1,
            "max_tokens": self.max_length - len(tokens),
            "sampling_params": self.params_of(request),
            "lora_request": None,
        }
        call_with(self.slots.add_request, **offered)
        slot: int = self.slots.req_id_to_index[name]
        if hasattr(self.sampler, "add_request"):
            call_with(self.sampler.add_request, req_idx=slot, **offered)
        return slot

    def _commit(self, slots: list[int]) -> None:
        self.slots.apply_staged_writes()
        self.sampler.apply_staged_writes()
        if self.most_drafts and not self.state_class:
            # Drafts follow a sampled token. Later releases discard those that follow a prefill.
            self.slots.prefill_len.np[slots] -= 1
            self.slots.prefill_len.copy_to_uva()

    def _prepare_step(self) -> None:
        """Fill the fields of the runner's `InputBatch` that samplers read."""
        rows = np.array([request.rows for request in self.requests], np.int32)
        known = np.array([len(r.prompt) + len(r.output) for r in self.requests], np.int32)
        slots = np.array([self.slots.req_id_to_index[str(n)] for n in range(len(rows))], np.int32)
        starts = np.concatenate([[0], rows.cumsum()]).astype(np.int32)
        depths = np.arange(starts[-1]) - starts[:-1].repeat(rows)
        self.input_batch = SimpleNamespace(
            num_reqs=len(rows),
            num_draft_tokens=int(starts[-1]) - len(rows),
            idx_mapping=self.ints(slots),
            idx_mapping_np=slots,
            expanded_idx_mapping=self.ints(slots.repeat(rows)),
            expanded_local_pos=self.ints(depths),
            cu_num_logits=self.ints(starts),
            cu_num_logits_np=starts,
            logits_indices=torch.arange(starts[-1], device=self.device),
            logits_indices_np=np.arange(starts[-1]),
            input_ids=self.ints(self.inputs()),
            input_ids_cpu=torch.tensor(self.inputs()),
            positions=self.ints(known.repeat(rows) - 1 + depths).long(),
            seq_lens=self.ints(known + rows - 1),
            seq_lens_np=known + rows - 1,
            seq_lens_cpu_upper_bound=torch.from_numpy(known + rows - 1),
            prefill_len_np=known,
            is_prefilling_np=np.zeros(len(rows), bool),
        )
        parts = (
            getattr(self.sampler, f"{name}_state", None) for name in ("penalties", "bad_words")
        )
        states = [self.sampler] if self.state_class else filter(None, parts)
        self._state_calls = list(map(self._call_of, states))

    def _call_of(self, state: Any) -> tuple[Any, str, list[Any]]:
        method = next(
            n for n in ("apply", "apply_penalties", "apply_bad_words") if hasattr(state, n)
        )
        known = vars(self.input_batch) | {"ctx": self.input_batch} | self.settings
        _, *wanted = inspect.signature(getattr(state, method)).parameters
        return state, method, [known[name] for name in wanted]


class _EarlyV2Driver(V2Driver):
    """vLLM 0.13, where the request state holds the sampling parameters."""

    def _build_sampler(self) -> None:
        states = resolve_name("vllm_ascend.worker.v2.states")
        with states.uva_wrapper():
            self.slots = call_with(states.AscendRequestState, **self.settings)
        self.sampler = resolve_name("vllm_ascend.worker.v2.sample.sampler:AscendSampler")()

    def _commit(self, slots: list[int]) -> None:
        self.slots.prefill_len.copy_to_gpu()

    def step(self, logits: torch.Tensor, draft_logits: torch.Tensor | None = None) -> Any:
        batch, drafts = self.input_batch, self.most_drafts
        metadata = self.slots.make_sampling_metadata(
            batch.idx_mapping, batch.idx_mapping_np, batch.positions
        )
        if drafts:
            expand = resolve_name(f"{_GPU}.sample.metadata:expand_sampling_metadata")
            metadata = expand(metadata, batch.cu_num_logits, drafts + 1)
        output = self.sampler(logits, metadata)
        output.num_sampled = self.ints([1] * batch.num_reqs)
        if drafts:
            reject = resolve_name(f"{_GPU}.spec_decode.rejection_sample:rejection_sample")
            output.sampled_token_ids, output.num_sampled = reject(
                output.sampled_token_ids, batch.input_ids, batch.cu_num_logits, drafts
            )
        return output


def v2_driver(requests: list[Request], vocab: int, device: torch.device = CPU) -> V2Driver:
    """The whole sampler, on any release."""
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    return (V2Driver if hasattr(Sampler, "add_request") else _EarlyV2Driver)(
        requests, vocab, device
    )
