"""One step of the V1 runner's sampling, through the classes that vllm-ascend's runner builds.

    batch = V1Batch([Request(output=[2], drafts=[3], presence_penalty=1.0)], vocab_size=8)
    tokens = batch.sample(torch.randn(batch.rows, 8))        # a list of tokens for each request

Call it in a started worker. `sampling_metadata` and `spec_metadata` need only vLLM.
"""

import importlib
import itertools
from types import SimpleNamespace

import torch


class V1Batch:
    def __init__(self, requests, vocab_size):
        self.rows = sum(request.rows for request in requests)
        self.metadata = sampling_metadata(requests, vocab_size)
        self.spec_metadata = spec_metadata(requests)
        self.sampler, self.rejection_sampler = ascend_samplers()

    def step(self, logits, draft_probs=None):
        """The sampler's own output."""
        if self.spec_metadata is None:
            return self.sampler(logits=logits, sampling_metadata=self.metadata)
        return self.rejection_sampler(self.spec_metadata, draft_probs, logits, self.metadata)

    def sample(self, logits, draft_probs=None):
        sampled = self.step(logits, draft_probs).sampled_token_ids.tolist()
        return [[token for token in tokens if token != -1] for tokens in sampled]


def ascend_samplers():
    """The plain sampler and the rejection sampler of this release, on this chip."""
    from vllm_ascend import _build_info

    plain = ["vllm_ascend.sample.sampler:AscendSampler"]
    rejection = [
        "vllm_ascend.sample.rejection_sampler:AscendRejectionSampler",
        "vllm.v1.sample.rejection_sampler:RejectionSampler",
    ]
    if _build_info.__device_type__ == "_310P":
        plain.insert(0, "vllm_ascend._310p.sample.sampler:AscendSampler310")
        rejection.insert(0, "vllm_ascend._310p.sample.rejection_sampler:AscendRejectionSampler310")
    sampler = first_that_exists(*plain)()
    return sampler, first_that_exists(*rejection)(sampler)


def first_that_exists(*paths):
    for path in paths:
        module, name = path.split(":")
        try:
            return getattr(importlib.import_module(module), name)
        except ModuleNotFoundError as error:
            if not module.startswith(error.name):
                raise
        except AttributeError as error:
            if error.name != name:
                raise
    raise LookupError(f"this release has none of {paths}")


def sampling_metadata(requests, vocab_size):
    from vllm.v1.sample.metadata import SamplingMetadata

    def floats(name):
        return torch.tensor([getattr(request, name) for request in requests], dtype=torch.float32)

    greedy = [request.temperature == 0 for request in requests]
    top_k = torch.tensor([request.top_k or vocab_size for request in requests], dtype=torch.int32)
    longest = max(len(request.prompt) for request in requests)
    prompts = [r.prompt + [vocab_size] * (longest - len(r.prompt)) for r in requests]
    penalised = any(request.penalised for request in requests)
    logprobs = [request.logprobs for request in requests if request.logprobs is not None]
    return SamplingMetadata(
        temperature=None if all(greedy) else floats("temperature"),
        all_greedy=all(greedy),
        all_random=not any(greedy),
        top_p=floats("top_p") if any(request.top_p < 1 for request in requests) else None,
        top_k=top_k if any(request.top_k for request in requests) else None,
        generators={
            row: torch.Generator().manual_seed(request.seed)
            for row, request in enumerate(requests)
            if request.seed is not None and request.temperature
        },
        max_num_logprobs=max(logprobs, default=None),
        no_penalties=not penalised,
        prompt_token_ids=torch.tensor(prompts) if penalised else None,
        frequency_penalties=floats("frequency_penalty"),
        presence_penalties=floats("presence_penalty"),
        repetition_penalties=floats("repetition_penalty"),
        output_token_ids=[request.output for request in requests],
        spec_token_ids=[request.drafts for request in requests],
        allowed_token_ids_mask=None,
        bad_words_token_ids={row: r.bad_words for row, r in enumerate(requests) if r.bad_words},
        logitsprocs=_logits_processors(requests),
    )


def _logits_processors(requests):
    from vllm.v1.sample import logits_processor as lp

    wanted = any(request.min_p or request.logit_bias for request in requests)
    if not wanted or any(request.drafts for request in requests):  # vLLM drops them with drafts
        return lp.LogitsProcessors()
    config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=len(requests)))
    added = [(row, r.sampling_params(), r.prompt, r.output) for row, r in enumerate(requests)]
    kinds = (lp.LogitBiasLogitsProcessor, lp.MinPLogitsProcessor)
    processors = [kind(config, torch.device("cpu"), False) for kind in kinds]
    for processor in processors:
        processor.update_state(lp.BatchUpdate(len(requests), removed=[], added=added, moved=[]))
    return lp.LogitsProcessors(processors)


def spec_metadata(requests):
    """None for a step without drafts, as in the runner."""
    from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32)

    counts = [len(request.drafts) for request in requests]
    if not any(counts):
        return None
    ends = list(itertools.accumulate(request.rows for request in requests))
    bonus_rows = {end - 1 for end in ends}
    return SpecDecodeMetadata(
        draft_token_ids=ints(token for request in requests for token in request.drafts),
        num_draft_tokens=counts,
        cu_num_draft_tokens=ints(itertools.accumulate(counts)),
        cu_num_sampled_tokens=ints(ends),
        target_logits_indices=ints(row for row in range(ends[-1]) if row not in bonus_rows),
        bonus_logits_indices=ints(sorted(bonus_rows)),
        logits_indices=ints(range(ends[-1])),
    )
