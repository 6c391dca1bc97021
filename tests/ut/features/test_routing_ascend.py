"""No patch sends an operator to the AI CPU, or uses one for which the testbed has no rule.

Each patch that acts in a worker runs its `verify` cases, with its kernels and without. What the
release's own code calls does not count.
"""

import re

import pytest

from ascend_patches.core import runtime
from ascend_patches.core.gates import targets_of
from ascend_patches.harness.checks import check_of
from ascend_patches.harness.driver import CPU
from ascend_patches.patching.process import manager
from tests.support.patched_host import on_patched_host

IN_A_WORKER = re.compile(r"\.(sample|worker|spec_decode|model_executor|ops)\b|^triton\.")
OUR_CHECKS = re.compile(r"ascend_patches\.(harness\.|.*\.(check|reference|rig|audit):)")
ALLOWED = (
    # Once in a process, it makes the release's own draw to see how far that moves a generator.
    r"ascend_patches.features.seeds.prefill_v2_310p:\d+: exponential_",
)


def off_the_core(chip, only=None):
    """The offending calls, and the modules of ours that made any call."""
    from ascend_patches_testbed.record import Record

    in_use = {record.id for record in manager().status() if record.state in ("applied", "pending")}
    record = Record(chip)
    for patch in manager().patches:
        modules = [target.symbol.module for target in targets_of(patch, manager().facts)]
        is_wanted = patch.id in (only or in_use) and any(map(IN_A_WORKER.search, modules))
        if not is_wanted or patch.feature in ALLOWED:
            continue
        has_kernels = patch.operation and runtime.backend_of(patch.operation) == "triton"
        for in_torch in [[], [patch.operation]] if has_kernels else [[]]:
            with runtime.in_torch(in_torch), record:
                for case in check_of(patch).cases(CPU):
                    case.run()
    found = record.off_the_core("ascend_patches.")
    excused = re.compile("|".join((OUR_CHECKS.pattern, *ALLOWED)))
    return sorted(call for call in found if not excused.match(call)), {
        call.module.removeprefix("ascend_patches.features.") for call in record.calls
    }


def on(chip, releases, *modules, marks=()):
    return pytest.param(chip, modules, marks=[pytest.mark.vllm_ascend(releases), *marks], id=chip)


@pytest.mark.parametrize(
    ("chip", "modules"),
    [
        on("910b", "==0.26.*", "penalties.v2_ops", "drafts.ops"),
        on("310p", "==0.26.*", "penalties.v1_ops", "structured_output.ops", "draft_options.v1"),
        on("910b", ">=0.35", "mrope.ops", "thinking.v2"),
        on("310p", ">=0.35", "logprobs.ops"),
        on("910b", "<0.26", "penalties.v1_ops", marks=[pytest.mark.matrix]),
        on("310p", "<0.26", "penalties.v1_ops", marks=[pytest.mark.matrix]),
    ],
)
def test_no_patch_leaves_the_ai_core(chip, modules):
    found, callers = on_patched_host(chip, off_the_core, chip)
    assert found == []
    assert callers >= set(modules)


def with_a_mask_in_int16():
    import torch

    from ascend_patches.features.structured_output import ops

    ops.np.require = lambda bitmask, *_: bitmask.view("int16")
    ops._bits = lambda device: (1 << torch.arange(16)).short().to(device)
    return off_the_core("910b", {"v1_grammar_mask"})[0]


@pytest.mark.vllm_ascend("==0.26.*")
def test_a_patch_that_gives_right_answers_on_the_ai_cpu_is_caught():
    found = on_patched_host("910b", with_a_mask_in_int16)
    assert found
    assert all("structured_output.ops" in call and "eq(int16" in call for call in found)
