"""The fixes to the acceptance of draft tokens (speculative decoding)."""

from collections.abc import Iterator

import torch

from benchmarks.contests import Batch, Contest, Release, suite
from benchmarks.targets import speedup

_DRAFTS = 3
_PATCHES = ("v1_draft_acceptance", "v1_seeded_recovery", "v2_draft_acceptance")


def _v1(batch: Batch, work: str) -> Iterator[Contest]:
    release, server = Release("0.13.0", batch.device), batch.v1(_DRAFTS, batch.count // 16 + 1)
    sample = release.function("vllm_ascend.sample.rejection_sampler:rejection_sample")
    probs, spec = batch.logits(batch.count * _DRAFTS).softmax(dim=-1), server.spec_metadata
    ends = spec.cu_num_draft_tokens
    ends = torch.cat((ends.new_zeros(1), ends))[1:]  # its kernels read one entry before the first
    drafts = (probs.argmax(dim=-1).int(), spec.num_draft_tokens, _DRAFTS, ends)
    inputs = (*drafts, None, probs, spec.bonus_logits_indices[:, None], server.metadata)
    for patch in _PATCHES[:2]:
        yield Contest(patch, work, release, lambda: sample(*inputs))


def _v2(batch: Batch, work: str) -> Iterator[Contest]:
    release, step = Release("0.26.0rc1", batch.device), batch.v2(_DRAFTS)
    module = "vllm_ascend.worker.v2.spec_decode.rejection_sampler_utils"
    sample, logits = (
        release.function(f"{module}:rejection_sample"),
        batch.logits(len(step.positions)),
    )
    inputs = (
        *(logits, None, logits.argmax(dim=-1).roll(1).int(), step.cu_num_logits, step.positions),
        *(step.idx_mapping, step.expanded_idx_mapping, step.expanded_local_pos),
        *(*batch.by_slot(), _DRAFTS),
    )
    yield Contest(_PATCHES[2], work, release, lambda: sample(*inputs))


def contests(batch: Batch) -> Iterator[Contest]:
    for runner in (_v1, _v2):
        yield from runner(batch, f"rejection_sample, {batch.count} requests, {_DRAFTS} drafts")


SUITES = {"fixes": suite(contests)}
TARGETS = [speedup(0.95, patch) for patch in _PATCHES]
