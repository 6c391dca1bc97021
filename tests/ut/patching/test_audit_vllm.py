"""ASCEND_PATCHES_AUDIT, through the release's real classes."""

import os
import random
import sys
from types import SimpleNamespace

import pytest
import torch

from ascend_patches.core import runtime
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import audits, scenarios
from ascend_patches.patching import audit
from ascend_patches.server import rank
from tests.support.sabotage import sabotaged
from tests.support.samplers import BAD_WORDS, PENALTIES, record_of

pytestmark = pytest.mark.vllm(">=0.18,!=0.23.*")
VOCAB = 64
ONLY_RANK = SimpleNamespace(
    vllm_config=SimpleNamespace(
        parallel_config=SimpleNamespace(world_size=1, distributed_executor_backend="uni")
    )
)


@pytest.fixture(autouse=True)
def no_findings_are_left(mocker):
    mocker.patch.dict(audit.findings, clear=True)


def stepper(patch_id, driver, requests=3):
    make, rng = scenarios.censored if "words" in patch_id else scenarios.penalised, random.Random(0)
    made = driver([make(rng, VOCAB, 5, 3, drafts) for drafts in (2, 5, 1)[:requests]], VOCAB)

    def step(patch_id=patch_id):
        before = torch.randn(len(made.rows()), VOCAB)
        before[:, 3], before[:, 4] = torch.nan, -torch.inf
        after, rows = made.process(before.clone()), made.rows()
        audit._comparisons(os.getpid()).join()
        is_right = audits.mismatches(before, after, penalties, rows) == 0
        made.advance([[rng.randrange(VOCAB)] for _ in made.requests])
        return is_right

    return step


@pytest.mark.parametrize(("patch_id", "driver"), PENALTIES + BAD_WORDS)
def test_that_share_of_steps_is_audited_and_right_ones_pass(start, rules, patch_id, driver):
    rules()
    start("310p", ASCEND_PATCHES_AUDIT="0.5")
    step = stepper(patch_id, driver)
    for _ in range(6):
        step()
    record = record_of(patch_id)
    assert (record.calls, record.audited, record.mismatches, record.errors) == (6, 3, 0, 0)


@pytest.mark.parametrize(("patch_id", "driver"), PENALTIES)
def test_a_mismatch_takes_the_kernel_out_and_logs_no_token(start, rules, mocker, patch_id, driver):
    rules()
    start(ASCEND_PATCHES_AUDIT="1")
    step, logged = (
        stepper(patch_id, driver, requests=1),
        mocker.patch.object(runtime.logger, "error"),
    )
    with sabotaged(lambda logits, launch: logits[0, :2].add_(1)):
        assert [step(), rank.before_step(lambda _: step(), ONLY_RANK)] == [False, True]
    record = record_of(patch_id)
    assert (record.backend, record.audited, record.mismatches) == ("torch", 2, 1)
    assert record.fallback == "the audit found 2 value(s) that differ from the reference"
    assert [call.args[0] % call.args[1:] for call in logged.call_args_list] == [
        f"ascend_patches: {patch_id}: {record.fallback}. Please report it.",
        f"ascend_patches: the kernel of {patch_id} is out of service: {record.fallback}.",
    ]


@pytest.mark.parametrize(("patch_id", "driver"), PENALTIES[:1])
def test_a_kernels_late_mismatch_is_not_blamed_on_torch(start, rules, mocker, patch_id, driver):
    rules()
    start(ASCEND_PATCHES_AUDIT="1")
    step, later = stepper(patch_id, driver, 1), mocker.patch.object(audit, "in_background")
    with sabotaged(lambda logits, launch: logits[0, :2].add_(1)):
        step(), step()
    for call in later.call_args_list:
        call.args[1]()
        rank.before_step(repr, ONLY_RANK)
    record = record_of(patch_id)
    assert (record.state, record.backend, record.mismatches) == ("applied", "torch", 2)


@pytest.mark.parametrize(("patch_id", "driver"), PENALTIES[:1])
def test_a_step_that_a_graph_captures_is_not_audited(start, mocker, monkeypatch, patch_id, driver):
    start("310p", ASCEND_PATCHES_AUDIT="1")
    step, npu = stepper(patch_id, driver), mocker.Mock()
    npu.is_current_stream_capturing.side_effect = [True, False]
    monkeypatch.setitem(sys.modules, "torch_npu.npu", npu)
    assert [step() and record_of(patch_id).audited for _ in range(2)] == [0, 1]


def test_a_digest_covers_the_tokens_that_were_drawn_and_few_are_kept(start, mocker):
    from ascend_patches.server import draws

    start("310p", ASCEND_PATCHES_AUDIT="1")
    mocker.patch.object(draws.parallel_state, "get_tp_group").return_value.world_size = 2

    def digest_of(*tokens):
        output = SimpleNamespace(sampled_token_ids=torch.tensor([tokens]))
        draws.after_v2(lambda *_: None, None, None, output, torch.tensor([2]))
        audit._comparisons(os.getpid()).join()
        return list(draws.digests().values())[-1]

    assert digest_of(5, 6, 77) == digest_of(5, 6, 88) != digest_of(5, 7, 77)
    assert len({digest_of(token, 0, 0) for token in range(300)}) == 300
    assert len(draws.digests()) == 256


@pytest.mark.parametrize(("patch_id", "driver"), BAD_WORDS)
def test_a_ban_that_is_missed_is_a_mismatch(start, rules, mocker, patch_id, driver):
    rules()
    start("310p", ASCEND_PATCHES_AUDIT="1")
    step = stepper(patch_id, driver)
    mocker.patch("ascend_patches.features.bad_words.v1_ops.apply")
    mocker.patch("ascend_patches.features.bad_words.v2_ops.SlotBadWords.apply")
    step()
    assert record_of(patch_id).mismatches == 1


@pytest.mark.parametrize(("patch_id", "driver"), PENALTIES)
@pytest.mark.parametrize("failing_copy", [0, -1], ids=["before the step", "after it"])
def test_an_audit_that_fails_leaves_the_step_right(
    start, rules, mocker, patch_id, driver, failing_copy
):
    rules()
    start("310p", ASCEND_PATCHES_AUDIT="1")
    step = stepper(patch_id, driver)
    mocker.patch.object(audits, ("download", "later")[failing_copy], side_effect=MemoryError)
    assert step()
    assert (record_of(patch_id).audited, record_of(patch_id).errors) == (0, 1)


@pytest.mark.parametrize(("counted", "mismatches"), [([2, 0], 0), ([1, 0], 1)])
def test_the_nan_count_is_audited(start, mocker, counted, mismatches):
    from vllm.v1.worker.gpu.metrics import logits

    start("310p", ASCEND_PATCHES_AUDIT="1")
    mocker.patch("ascend_patches.features.nan_count.ops.count", return_value=torch.tensor(counted))
    logits.get_num_nans(torch.tensor([[torch.nan, torch.nan], [0, 0]]))
    audit._comparisons(os.getpid()).join()
    assert (record_of("v2_libdevice").audited, record_of("v2_libdevice").mismatches) == (
        1,
        mismatches,
    )
