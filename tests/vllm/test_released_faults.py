"""Each fault is there with its patch switched off, and gone with it on."""

import importlib
import sys
from types import ModuleType
from unittest import mock

import pytest
import torch

import ascend_patches
from ascend_patches.checks import mrope, v1_no_triton, v2_bad_words, v2_penalties
from ascend_patches.checks.base import call_with
from ascend_patches.checks.host_memory import shared_with
from ascend_patches.checks.reference import Request
from ascend_patches.checks.v1_driver import V1DraftDriver, V1Driver
from tests.cases import STRENGTHS, banned, process
from tests.support.ascend_rules import LaunchError, launch_rules
from tests.support.hollow import hollow_tensors
from tests.support.samplers import CPU, HAS_V1, HAS_V2_STATES, record_of

VOCAB = 151_936


def launches_of_one_step(make, request, rows):
    """The rows are one request's drafts, which is quicker to set up than as many requests."""
    request.drafts = [1] * (rows - 1)
    with launch_rules(run=False):
        driver = make([request], VOCAB, CPU)
    with hollow_tensors(wider_than=100_000), launch_rules(run=False) as launches:
        driver.process(torch.empty(rows, VOCAB))
    return [launch.programs for launch in launches]


@HAS_V2_STATES
@pytest.mark.parametrize(
    ("patch_id", "make", "settings", "too_many"),
    [
        ("v2_penalties", v2_penalties.driver, STRENGTHS, 3450),
        ("v2_bad_words", v2_bad_words.driver, {"bad_words": [[n] for n in range(128)]}, 512),
    ],
    ids=["penalties", "bad_words"],
)
def test_a_large_batch_launches(start, patch_id, make, settings, too_many):
    start(without=[patch_id])
    assert launches_of_one_step(make, Request([1], **settings), too_many - 1)
    with pytest.raises(LaunchError, match="less than 65536"):
        launches_of_one_step(make, Request([1], **settings), too_many)
    start()
    for rows in (too_many, 65_536):
        assert 0 < max(launches_of_one_step(make, Request([1], **settings), rows)) <= 40


def test_mrope_launches_for_70_000_tokens(start, rules):
    rules(run=False)
    rope = mrope.layer(16, [4, 2, 2], True, torch.float16, CPU)
    inputs = mrope.inputs(rope, 70_000, 1, 1)
    start(without=["mrope"])
    with pytest.raises(LaunchError, match="less than 65536"):
        rope.forward_cuda(*inputs)
    start()
    rope.forward_cuda(*inputs)
    assert record_of("mrope").calls == 1


@pytest.mark.vllm(">=0.17,<0.28")
def test_a_bad_word_that_ends_in_the_drafts_is_banned_in_the_right_row(start, rules):
    def bans():
        request = Request([5], [10, 11], [12, 13], bad_words=[[12, 13, 40], [11, 11, 50]])
        return list(banned(v2_bad_words.driver([request], 128, CPU)).values())

    rules()
    start(without=["v2_bad_words"])
    assert bans() == [[], [50], []]
    start()
    assert bans() == [[], [], [40]]


@HAS_V2_STATES
def test_a_stray_id_is_not_counted_against_the_next_request(start, rules):
    def neighbours_logits():
        requests = [Request([0], [], presence=1.0), Request([0], [4 + 2], presence=1.0)]
        driver = v2_penalties.driver(requests, 4, CPU)
        # The stray write must land in the table, or the test would corrupt its own heap.
        assert driver.slots.req_id_to_index == {"0": 1, "1": 0}
        return process(driver, [0, 0, 0, 0])[0, 0].tolist()

    rules()
    start(without=["v2_penalties"])
    assert neighbours_logits() == [0, 0, -1, 0]
    start()
    assert neighbours_logits() == [0, 0, 0, 0]


@pytest.mark.vllm("<0.14")
def test_one_requests_words_are_not_banned_in_anothers_drafts(start):
    def bans():
        requests = [Request([1], [2], [3]), Request([1], [2], [3], bad_words=[[7]])]
        return list(banned(V1DraftDriver(requests, 8, CPU)).values())

    start(without=["v1_bad_words"])
    assert bans() == [[7], []]
    start()
    assert bans() == [[], [7]]


@HAS_V1
def test_a_step_with_drafts_launches_nothing_on_the_310p(start, rules):
    rules("310p")
    small = [case for case in v1_no_triton.CHECK.cases(CPU) if "100 ids" in case.name]
    start("310p", without=["v1_no_triton"])
    for case in small:
        with pytest.raises(LaunchError, match="Ascend310P3"):
            case.run()
    start("310p")
    for case in small:
        case.run()
    assert record_of("v1_no_triton").calls == 2


@HAS_V1
@pytest.mark.parametrize("profile", ["910b", "310p"])
@pytest.mark.parametrize("driver", [V1Driver, V1DraftDriver])
def test_cudas_operator_is_not_called_where_tensors_claim_to_be_cuda(
    start, rules, mocker, profile, driver
):
    def penalised():
        made = driver([Request([0, 1], [2, 2], [2], repetition=2.0)], 4, CPU)
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            return [row.tolist() for row in process(made, [2, -2, 2, 2]).values()]

    rules(profile)
    absent = AttributeError("no operator apply_repetition_penalties_")
    mocker.patch.object(
        torch.ops._C, "apply_repetition_penalties_", side_effect=absent, create=True
    )
    start(profile, without=["v1_penalties", "v1_rejection_penalties"])
    with pytest.raises(AttributeError, match="apply_repetition_penalties_"):
        penalised()
    start(profile)
    assert penalised() == [[1, -4, 1, 2]]


@pytest.mark.parametrize("extras", ["cann", "ascend"])
def test_the_nan_count_takes_canns_libdevice_and_gives_cudas_back(start, monkeypatch, extras):
    metrics = importlib.import_module("vllm.v1.worker.gpu.metrics.logits")
    importlib.import_module("ascend_patches.kernels.nan_count")  # it must not keep the stand-in
    cudas, canns = metrics.libdevice, ModuleType("libdevice")
    monkeypatch.setitem(sys.modules, f"triton.language.extra.{extras}.libdevice", canns)
    start(without=["v2_libdevice"])
    assert metrics.libdevice is cudas
    start()
    assert metrics.libdevice is canns
    ascend_patches.revert()
    assert metrics.libdevice is cudas


@pytest.mark.parametrize(("profile", "kernels"), [("910b", ["count_nans"]), ("310p", [])])
def test_the_sampler_counts_nans_without_cudas_kernel(start, rules, profile, kernels):
    from vllm.v1.worker.gpu.sample import sampler

    start(profile)
    launches = rules(profile)
    logits = torch.tensor([[torch.nan, 0, torch.nan], [torch.inf, 0, -torch.inf]])
    assert sampler.get_num_nans(logits).tolist() == [2, 0]
    assert [launch.kernel for launch in launches] == kernels


@HAS_V2_STATES
@pytest.mark.parametrize("wanted", [True, False])
def test_the_nan_count_is_compiled_at_the_start_if_it_is_wanted(start, rules, monkeypatch, wanted):
    from vllm.config import get_current_vllm_config
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    monkeypatch.setenv("VLLM_COMPUTE_NANS_IN_LOGITS", str(int(wanted)))
    start()
    launches = rules()
    slots = v2_penalties.driver([Request([1])], 8, CPU).slots
    sizes = {"max_num_reqs": 1, "vocab_size": 8, "device": CPU}
    with shared_with(CPU):
        call_with(Sampler, vllm_config=get_current_vllm_config(), req_states=slots, **sizes)
    assert ("count_nans" in {launch.kernel for launch in launches}) == wanted


@pytest.mark.vllm(">=0.17")
def test_top_k_and_top_p_launch_no_kernel(start, rules):
    from vllm.v1.sample.ops import topk_topp_sampler

    start()
    launches = rules()
    logits = torch.tensor([[0.1, 0.4, 0.05, 0.3, 0.15]] * 8).log()
    kept = topk_topp_sampler.apply_top_k_top_p(logits, torch.full((8,), 2), torch.full((8,), 0.5))
    assert kept.isfinite().nonzero()[:, 1].tolist() == [1] * 8
    assert (launches, record_of("v2_top_k_top_p").calls) == ([], 1)
