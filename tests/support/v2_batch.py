"""One step of the V2 runner's sampling, through the classes that vllm-ascend's runner builds.

    batch = V2Batch([Request(output=[2], drafts=[3], presence_penalty=1.0)], vocab_size=8)
    tokens = batch.sample(torch.randn(batch.rows, 8))        # a list of tokens for each request

Call it in a started worker. Requests take their slots from the last to the first, as in vLLM.
"""

import inspect
from types import SimpleNamespace

import numpy as np
import torch

from tests.support.v1_batch import first_that_exists

_CPU = torch.device("cpu")


def V2Batch(requests, vocab_size):
    """The batch for the installed release."""
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    return (_Batch if hasattr(Sampler, "add_request") else _EarlyBatch)(requests, vocab_size)


def _call(function, **offered):
    """Call with those of the arguments that this release's signature names."""
    wanted = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in wanted})


class _Batch:
    def __init__(self, requests, vocab_size):
        from vllm.config import get_current_vllm_config

        self.rows = sum(request.rows for request in requests)
        self.drafts = max(len(request.drafts) for request in requests)
        self._settings = {
            "vllm_config": get_current_vllm_config(),
            "max_num_reqs": len(requests),
            "max_model_len": max(len(r.prompt) + len(r.output) for r in requests) + 64,
            "max_num_batched_tokens": self.rows,
            "num_speculative_steps": self.drafts,
            "num_speculative_tokens": self.drafts + 1,
            "vocab_size": vocab_size,
            "device": _CPU,
            "pin_memory": False,
            "model_dtype": torch.float32,
            "cache_draft_logits": False,
        }
        self._build()
        slots = [self._add(str(index), request) for index, request in enumerate(requests)]
        self._commit()
        self.input_batch = _input_batch(requests, slots)

    def _build(self):
        from vllm_ascend import _build_info

        states = ["vllm.v1.worker.gpu.states:RequestState"]
        sampler = [
            "vllm_ascend.worker.v2.sample.sampler:AscendSampler",
            "vllm.v1.worker.gpu.sample.sampler:Sampler",
        ]
        rejection = ["vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler"]
        if _build_info.__device_type__ == "_310P":
            own = "vllm_ascend._310p.worker.v2"
            states.insert(0, f"{own}.states:Ascend310PRequestState")
            sampler.insert(0, f"{own}.sampler:Ascend310PSampler")
            rejection.insert(0, f"{own}.rejection_sampler:RejectionSampler310V2")
        self.req_states = _call(first_that_exists(*states), **self._settings)
        self.sampler = _call(
            first_that_exists(*sampler), req_states=self.req_states, **self._settings
        )
        self.rejection_sampler = _call(
            first_that_exists(*rejection),
            sampler=self.sampler,
            spec_config=_spec_config(self.drafts),
            **self._settings,
        )

    def _add(self, name, request):
        tokens = request.prompt + request.output
        offered = {
            "req_id": name,
            "prompt_len": len(request.prompt),
            "all_token_ids": tokens,
            "prefill_token_ids": tokens,
            "num_computed_tokens": len(tokens) - 1,
            "max_tokens": 64,
            "sampling_params": request.sampling_params(),
            "lora_request": None,
        }
        _call(self.req_states.add_request, **offered)
        slot = self.req_states.req_id_to_index[name]
        if hasattr(self.sampler, "add_request"):
            _call(self.sampler.add_request, req_idx=slot, **offered)
        return slot

    def _commit(self):
        self.req_states.apply_staged_writes()
        self.sampler.apply_staged_writes()
        if self.drafts:
            # Drafts follow a sampled token. Later releases discard those that follow a prefill.
            self.req_states.prefill_len.np -= 1
            self.req_states.prefill_len.copy_to_uva()

    def step(self, logits, draft_logits=None):
        """The sampler's own output. `draft_logits` is `[slots, drafts, vocab]`."""
        if not self.drafts:
            return self.sampler(logits, self.input_batch)
        return self.rejection_sampler(logits, self.input_batch, draft_logits)

    def sample(self, logits, draft_logits=None):
        output = self.step(logits, draft_logits)
        rows = zip(output.sampled_token_ids.tolist(), output.num_sampled.tolist(), strict=True)
        return [tokens[:count] for tokens, count in rows]


class _EarlyBatch(_Batch):
    """vLLM 0.13, where the request state holds the sampling parameters."""

    def _build(self):
        from vllm_ascend.worker.v2 import states
        from vllm_ascend.worker.v2.sample.sampler import AscendSampler

        with states.uva_wrapper():
            self.req_states = _call(states.AscendRequestState, **self._settings)
        self.sampler = AscendSampler()

    def _commit(self):
        self.req_states.prefill_len.copy_to_gpu()

    def step(self, logits, draft_logits=None):
        from vllm.v1.worker.gpu.sample.metadata import expand_sampling_metadata
        from vllm.v1.worker.gpu.spec_decode.rejection_sample import rejection_sample

        batch = self.input_batch
        metadata = self.req_states.make_sampling_metadata(
            batch.idx_mapping, batch.idx_mapping_np, batch.positions
        )
        if self.drafts:
            metadata = expand_sampling_metadata(metadata, batch.cu_num_logits, self.drafts + 1)
        output = self.sampler(logits, metadata)
        output.num_sampled = torch.ones(batch.num_reqs, dtype=torch.int32)
        if self.drafts:
            output.sampled_token_ids, output.num_sampled = rejection_sample(
                output.sampled_token_ids, batch.input_ids, batch.cu_num_logits, self.drafts
            )
        return output


def _spec_config(drafts):
    """vLLM's defaults. A real `SpeculativeConfig` would want a draft model."""
    from vllm.config import SpeculativeConfig

    defaults = {name: f.default for name, f in SpeculativeConfig.__dataclass_fields__.items()}
    return SimpleNamespace(**{**defaults, "num_speculative_tokens": drafts})


def _input_batch(requests, slots):
    """The fields of the runner's `InputBatch` that samplers read."""
    rows = np.array([request.rows for request in requests], dtype=np.int32)
    known = np.array([len(r.prompt) + len(r.output) for r in requests], dtype=np.int32)
    slots = np.array(slots, dtype=np.int32)
    starts = np.concatenate([[0], rows.cumsum()]).astype(np.int32)
    local = np.arange(starts[-1], dtype=np.int32) - starts[:-1].repeat(rows)
    inputs = [token for r in requests for token in [(r.output or r.prompt)[-1], *r.drafts]]
    return SimpleNamespace(
        num_reqs=len(requests),
        num_draft_tokens=int(starts[-1]) - len(requests),
        idx_mapping=torch.from_numpy(slots),
        idx_mapping_np=slots,
        expanded_idx_mapping=torch.from_numpy(slots.repeat(rows)),
        expanded_local_pos=torch.from_numpy(local),
        cu_num_logits=torch.from_numpy(starts),
        cu_num_logits_np=starts,
        logits_indices=torch.arange(starts[-1]),
        input_ids=torch.tensor(inputs, dtype=torch.int32),
        positions=torch.from_numpy(known.repeat(rows) - 1 + local).long(),
        seq_lens=torch.from_numpy(known + rows - 1),
        seq_lens_np=known + rows - 1,
        seq_lens_cpu_upper_bound=torch.from_numpy(known + rows - 1),
        prefill_len_np=known,
    )
