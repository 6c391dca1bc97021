"""How many calls a step makes to the device, for each kind of traffic, after a request joins."""

from unittest import mock

import pytest
import torch
from ascend_patches_testbed.record import Record

from ascend_patches.core import runtime
from ascend_patches.features.step import empty_rows, with_torch
from ascend_patches.harness import traffic
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver
from tests.support.patched_host import on_patched_host
from tests.support.sampling_paths import path

VOCAB, REQUESTS = 4224, len(traffic.MIXES["api"].options)
MOST = {
    "kernels": {"chat": 4, "penalty": 8, "reasoning": 6, "rollout": 6, "api": 16},
    "torch": {"chat": 20, "penalty": 45, "reasoning": 70, "rollout": 30, "api": 120},
}
# Where a step is over those, the count that it has.
OVER = {
    ("v1", "310p", "torch", "api"): 123,
    ("v2", "910b", "torch", "api"): 130,
    # This sampler's penalties and its check of draft tokens are the release's.
    ("v2", "310p", "torch", "penalty"): 99,
    ("v2", "310p", "torch", "reasoning"): 89,
    ("v2", "310p", "torch", "rollout"): 31,
    ("v2", "310p", "torch", "api"): 152,
}
# The release's code waits: V1 on a 310P for a seeded row's noise, and V2 there for penalties.
RELEASE_WAITS = {("v1", "310p", "api"), ("v2", "310p", "penalty"), ("v2", "310p", "api")}


class Idle(Record):
    """Counts the launches, and runs none."""

    def _launch(self, method, *args, **more):
        super()._launch(lambda *a, **k: None, *args, **more)


def calls_of(runner, backend, mix):
    """Return the calls, the waits, the calls that leave the AI core, and the seeded requests."""
    if backend == "torch":
        runtime.pass_over(["step", "v1_penalties", "v2_penalties"])
    pool = traffic.made_up_logits(VOCAB, torch.float16, CPU)
    kind, text = V1Driver if runner == "v1" else V2Driver, traffic.made_up_text(VOCAB)
    # All of it is recorded, so that what an earlier step uploaded counts as the device's.
    with Idle(runtime.profile.name) as record, mock.patch.object(empty_rows, "AT_ONCE", 99):
        steps = traffic.Traffic(kind, mix, REQUESTS, pool.to(CPU), text, prompt=16)
        steps.step()
        steps.join(steps.next_step_with(mix.options[-1]))
        if len(mix.options) > 1:  # most joins change such a batch's options
            with_torch.last_built.clear()
        del record.calls[:], record.waits[:]
        steps.step()
    seeded = sum(request.seed is not None for request in steps.requests)
    calls, waits = ([str(call) for call in each] for each in (record.calls, record.waits))
    return calls, waits, record.off_the_core("ascend_patches."), seeded


def calls_by_mix(runner, backend):
    found = {name: calls_of(runner, backend, mix) for name, mix in traffic.MIXES.items()}
    return found, dict(runtime.handed_back)


@pytest.mark.parametrize(
    ("runner", "profile", "backend"),
    [
        path(runner, profile, backend, releases=releases)
        for runner, releases in (("v1", "==0.23.*"), ("v2", "==0.35.*"))
        for profile, backend in (("910b", "kernels"), ("910b", "torch"), ("310p", "torch"))
    ],
)
def test_a_step_makes_few_calls_and_adds_no_wait(runner, profile, backend):
    found, handed_back = on_patched_host(profile, calls_by_mix, runner, backend)
    if (profile, backend) == ("910b", "torch"):  # the release needs no sort there, and is faster
        assert handed_back.pop((f"{runner}_step", "nothing to sort")) == 2
        del found["rollout"]
    assert handed_back == {}
    for name, (calls, waits, off_the_core, seeded) in found.items():
        most = OVER.get((runner, profile, backend, name), MOST[backend][name])
        assert 0 < len(calls) <= most + seeded * (runner == "v1"), (name, *calls)
        if (runner, profile, name) in RELEASE_WAITS:
            waits = [wait for wait in waits if not wait.startswith("vllm_ascend.")]
        assert (name, waits, off_the_core) == (name, [], set())
