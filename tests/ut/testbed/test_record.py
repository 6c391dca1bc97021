"""The record of calls, and the routing rules that it applies."""

import numpy as np
import pytest
import torch
from ascend_patches_testbed.npu import operators, streams
from ascend_patches_testbed.record import DOWNLOAD, KERNEL, UPLOAD, Capture, Record
from ascend_patches_testbed.routing import AI_CORE, AI_CPU, NO_RULE

from ascend_patches.device.tensors import upload
from ascend_patches.features.launch_grid import kernels

CHIP = torch.device("cpu")
LOGITS = torch.zeros(8, 151_936)
SMALL = torch.zeros(4, 64)
IDS = torch.zeros(4, 4, dtype=torch.int64)
MANY = torch.zeros(8, 256, dtype=torch.int64)
MASK = IDS.bool()

# Each with the chips on which it leaves the AI core.
FORMS = {
    "int16 compared": (lambda: IDS.int().view(torch.int16) == 0, "910b 310p"),
    "int32 compared": (lambda: IDS.int() == 0, ""),
    "above -inf": (lambda: -torch.inf < SMALL, "910b 310p"),
    "above a half": (lambda: SMALL > 0.5, ""),
    "not -inf": (lambda: -torch.inf != SMALL, ""),
    "indices of two shapes": (lambda: SMALL[IDS[:, :1], IDS], "910b 310p"),
    "indices of one shape": (lambda: SMALL[IDS, IDS], ""),
    "int64 filled by a mask": (lambda: IDS.masked_fill(MASK, 0), "910b 310p"),
    "int64 chosen by a mask": (lambda: torch.where(MASK, 0, IDS), ""),
    "int32 sum": (lambda: MASK.sum(dtype=torch.int32), "310p"),
    "count": (lambda: MASK.sum(), "310p"),
    "running count": (lambda: MASK.cumsum(1), "910b 310p"),
    "fp32 to int64": (lambda: SMALL.long(), "310p"),
    "the same through int32": (lambda: SMALL.int().long(), ""),
    "a cast inside a product": (lambda: IDS * 0.5, "310p"),
    "int32 and a number": (lambda: IDS.int() & 1, "310p"),
    "shift": (lambda: IDS.int() >> 1, "910b 310p"),
    "many gathered from much": (lambda: LOGITS.gather(1, MANY), "310p"),
    "few gathered from much": (lambda: LOGITS.gather(1, MANY[:, :250]), ""),
    "wide scatter": (lambda: LOGITS.scatter_(1, MANY, 0), "310p"),
    "scatter into two rows": (lambda: SMALL[:2].scatter_(1, IDS[:2], 0), "310p"),
    "scatter into four rows": (lambda: SMALL.scatter_(1, IDS, 0), ""),
    "a write with two gaps": (lambda: SMALL.view(4, 8, 8)[:, :4, :4].zero_(), "910b 310p"),
    "a write with one gap": (lambda: SMALL[:, :4].zero_(), ""),
    "random numbers": (lambda: torch.empty_like(SMALL).exponential_(), "310p"),
}


@pytest.fixture(params=[False, True], ids=["no_grad", "inference_mode"])
def either_mode(request):
    with torch.inference_mode(request.param):
        yield


def recorded(run, chip="910b"):
    with Record(chip) as record:
        run()
    return record


@pytest.mark.parametrize("form", FORMS)
def test_a_form_leaves_the_ai_core_on_these_chips(form, either_mode):
    run, slow_on = FORMS[form]
    for chip in ("910b", "310p"):
        routes = {call.route for call in recorded(run, chip).calls}
        assert routes - {AI_CORE} == ({AI_CPU} if chip in slow_on else set())
        assert routes


def test_an_operator_with_no_rule_is_named_with_its_caller():
    record = recorded(SMALL.erfinv)
    assert [call.route for call in record.calls] == [NO_RULE]
    assert record.off_the_core("tests.ut") == {str(record.calls[0])}
    assert record.off_the_core("vllm") == set()


def test_views_allocations_and_the_hosts_work_are_no_calls(either_mode):
    def run():
        SMALL.view(-1)[:9, None].expand(-1, 3).float().new_empty(3)
        torch.empty(3, device=CHIP)
        torch.from_numpy(np.ones(3)).cumprod(0).tolist()
        (torch.arange(3) << torch.tensor([1, 2, 3])).sum().item()

    record = recorded(run)
    assert record.calls + record.waits == []


@pytest.mark.parametrize(
    ("run", "routes", "waits"),
    [
        (lambda: upload(np.ones(3, np.float32), CHIP).exp(), [UPLOAD, AI_CORE], 0),
        (lambda: SMALL[0].copy_(torch.zeros(64), non_blocking=True), [UPLOAD], 0),
        (lambda: SMALL.to("cpu", non_blocking=True).exp(), [DOWNLOAD], 0),
        (lambda: SMALL.__setitem__((0, 0), 0.0), [AI_CORE], 0),
        (lambda: torch.tensor([1.0], device=CHIP).exp(), [UPLOAD, AI_CORE], 1),
        (lambda: torch.ones(3).to(CHIP), [UPLOAD], 1),
        (lambda: SMALL.cpu().numpy(), [DOWNLOAD], 1),
        (lambda: SMALL.tolist(), [DOWNLOAD], 1),
        (lambda: bool(MASK.any()), [AI_CORE, DOWNLOAD], 1),
        (lambda: IDS[MASK], [AI_CORE], 1),
        (lambda: streams.synchronize(), [], 1),
        (lambda: operators.npu_top_k_top_p(SMALL, k=IDS[0].int() + 1), [AI_CORE] * 2 + [KERNEL], 0),
    ],
)
def test_calls_and_waits_are_counted(run, routes, waits, either_mode):
    record = recorded(run)
    assert ([call.route for call in record.calls], len(record.waits)) == (routes, waits)


def test_a_launch_is_one_call():
    record = recorded(lambda: kernels.apply(IDS.int().clone()))
    assert [(call.route, call.module) for call in record.calls[2:]] == [(KERNEL, kernels.__name__)]


def test_a_replay_reads_the_inputs_again_but_not_the_hosts_values():
    given, scale = torch.ones(3), [2]
    with Capture("910b") as graph:
        result = (given * scale[0]).add_(1)[1:].cumsum(0)
    given.fill_(10)
    scale[0] = 3
    graph.forget_results()
    assert result.tolist() == [0, 0]
    graph.replay()
    assert result.tolist() == [21, 42]
