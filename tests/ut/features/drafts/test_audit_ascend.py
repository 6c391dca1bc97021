import os
from unittest import mock

import pytest
import torch

import ascend_patches
from ascend_patches.harness.request import Request
from ascend_patches.harness.v2 import v2_driver
from ascend_patches.patching import audit, process
from tests.support.host import on_host


def audits_and_mismatches(accepts_all):
    from ascend_patches.features.drafts import ops, v2

    def accept(drafts, target, draft, out):
        ops.accept(drafts, target, draft, out)
        if accepts_all:
            out.accepted.fill_(2)

    process.manager.cache_clear()
    process.manager().start()
    requests = [Request(drafts=[0, 1], temperature=float(n > 0), seed=n) for n in range(4)]
    driver, logits = v2_driver(requests, 4), torch.tensor([0.5, 0.1, 0.2, 0.2]).log().repeat(12, 1)
    with mock.patch.object(v2, "accept", accept):
        for _ in requests:
            driver.step(logits.clone())
            audit._comparisons(os.getpid()).join()
    record = next(r for r in ascend_patches.status() if r.id == "v2_draft_acceptance")
    return record.audited, record.mismatches


@pytest.mark.vllm_ascend(">=0.25,<0.27")
def test_the_audit_finds_drafts_that_should_not_have_passed():
    env = {"ASCEND_PATCHES_AUDIT": "1", "ASCEND_PATCHES_ONLY": "v2_draft_acceptance"}
    assert on_host("910b", audits_and_mismatches, False, env=env) == (4, 0)
    assert on_host("910b", audits_and_mismatches, True, env=env)[1] >= 2
