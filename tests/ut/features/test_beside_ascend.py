"""Requests through vllm-ascend's own classes reach our code, whichever of us was loaded first."""

import contextlib
import functools
import io
import json
import logging
from collections import Counter

import pytest
import torch

from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from tests.support.ascend_rules import LaunchError, launch_rules
from tests.support.host import on_host
from tests.support.patched_host import on_patched_host
from tests.support.sampling_paths import DRIVERS, path

HAS_V1 = pytest.mark.vllm_ascend("<0.31")
CHIPS = ["910b", "310p"]
PATHS = [path("v1", "910b"), path("v1", "310p"), path("v2", "910b", releases=">=0.18")]


def calls():
    import ascend_patches

    return {record.id: record.calls for record in ascend_patches.status() if record.calls}


def sample(runner, requests):
    """Logits favour small ids, so the token is the smallest that nothing has ruled out."""
    batch = DRIVERS[runner](requests, 16)
    return batch.sample(torch.linspace(0, -1, 16).repeat(batch.step_rows, 1))


def drafting_requests(**settings):
    return [
        Request([9], [0], [1, 3], presence_penalty=2.0, bad_words=[[1, 2]], **settings),
        Request([9], [1], [], presence_penalty=2.0, bad_words=[[0]], **settings),
        Request([9], [0], [0, 0, 5], **settings),
    ]


DRAFTED = [[1, 3, 2], [2], [0, 0, 0]]


def two_steps(runner):
    """One without drafts, one with, and the calls that they add."""
    before = calls()
    plain = sample(runner, [Request([9], [0], presence_penalty=2.0, bad_words=[[0, 1]])])
    tokens = (plain, sample(runner, drafting_requests()))
    return tokens, {name for name, count in calls().items() if count > before.get(name, 0)}


def rotary_step(sections, interleaved):
    """Hold a layer to its reference, and say whether it calls the chip's own operator."""
    from unittest import mock

    import torch_npu
    from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

    shape = (128, 128, 64, 1e4, True, torch.float32)
    layer = MRotaryEmbedding(*shape, mrope_section=sections, mrope_interleaved=interleaved)
    positions, q, k = torch.randint(64, (3, 2)), torch.randn(2, 384), torch.randn(2, 128)
    expected = layer.forward_native(positions, q.clone(), k.clone())
    if type(layer).__name__.endswith("310"):
        from vllm_ascend._310p.ops import rotary_embedding

        rotary_embedding.set_mrope_apply_rotary_slices(
            layer.cos_sin_cache,
            positions,
            mrope_section=sections,
            mrope_interleaved=interleaved,
            capacity_tokens=2,
        )
    with mock.patch.object(torch_npu, "npu_mrope", wraps=torch_npu.npu_mrope) as native:
        torch.testing.assert_close(layer(positions, q, k), expected)
    return native.called


def reached_by_rotary_step(*layout):
    before = calls().get("mrope", 0)
    native = rotary_step(*layout)
    return {"native": native, "ours": calls().get("mrope", 0) > before}


def verify_and_then_serve():
    """`verify` loads us first and starts the worker itself. A start is slow, so tests share it."""
    from ascend_patches.cli.main import main
    from tests.support import reach

    reach.record()
    logged, make_record = [], logging.getLogRecordFactory()

    def keep_record(*args, **kwargs):
        logged.append(make_record(*args, **kwargs))
        return logged[-1]

    logging.setLogRecordFactory(keep_record)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        code = main(["verify", "--json"])
    assert out.getvalue(), "verify did not start; see its output"
    report = json.loads(out.getvalue())
    report["logged"] = [(record.levelno, record.getMessage()) for record in logged]
    applied = {record["id"] for record in report["patches"] if record["state"] == "applied"}
    seen = {runner: two_steps(runner) for runner in DRIVERS if f"{runner}_penalties" in applied}
    rotary = reached_by_rotary_step([24, 20, 20], True)
    return {"code": code, "report": report, "rotary": rotary, **seen}


@functools.cache
def we_came_first(profile):
    strict = {"ASCEND_PATCHES_STRICT": "1"}
    return on_host(profile, verify_and_then_serve, started=False, env=strict)


@pytest.mark.parametrize("profile", CHIPS)
def test_verify_passes_on_the_chip(profile):
    seen = we_came_first(profile)
    results, environment = seen["report"]["results"], seen["report"]["environment"]
    failures = [row for row in results if row["result"] not in ("pass", "skipped")]
    assert not failures, json.dumps(failures, indent=1)
    assert (seen["code"], environment["profile"]) == (0, profile)
    assert all(environment[key] for key in ("chip", "cann", "torch_npu", "triton", "vllm_ascend"))


@pytest.mark.parametrize("profile", CHIPS)
def test_a_verify_that_passes_logs_no_error_and_no_warning_for_each_case(profile):
    logged = we_came_first(profile)["report"]["logged"]
    assert logged
    assert [text for level, text in logged if level >= logging.ERROR] == []
    warnings = Counter(text for level, text in logged if level == logging.WARNING)
    assert {text: count for text, count in warnings.items() if count > 3} == {}


@pytest.mark.parametrize("we_come", ["first", "last"])
@pytest.mark.parametrize(("runner", "profile"), PATHS)
def test_its_samplers_reach_our_penalties_and_bad_words(runner, profile, we_come):
    if we_come == "first":
        tokens, reached = we_came_first(profile)[runner]
    else:
        tokens, reached = on_patched_host(profile, two_steps, runner)
    assert tokens == ([[2]], DRAFTED)
    assert reached >= {f"{runner}_penalties", f"{runner}_bad_words"}
    assert ("v1_rejection_penalties" in reached) == (runner == "v1")


@pytest.mark.parametrize("profile", CHIPS)
def test_its_rotary_layer_reaches_our_kernel_where_triton_runs(profile):
    expected = {"native": False, "ours": profile == "910b"}
    assert we_came_first(profile)["rotary"] == expected
    assert on_patched_host(profile, reached_by_rotary_step, [24, 20, 20], True) == expected


def test_the_native_rotary_operator_keeps_its_shapes():
    reached = on_patched_host("910b", reached_by_rotary_step, [16, 24, 24], False)
    assert reached == {"native": True, "ours": False}


@pytest.mark.vllm_ascend("<0.14")
def test_interleaved_sections_do_not_crash_the_310p():
    with pytest.raises(LaunchError, match=r"Ascend310P3.*mrope"):
        on_host("310p", rotary_step, [24, 20, 20], True)
    on_patched_host("310p", rotary_step, [24, 20, 20], True)


@pytest.mark.vllm_ascend(">=0.18,<0.31")
def test_a_request_with_penalties_does_not_crash_the_310p():
    requests = [Request([9], [0], presence_penalty=2.0)]
    with pytest.raises(LaunchError, match="Ascend310P3"):
        on_host("310p", sample, "v1", requests)
    assert on_patched_host("310p", sample, "v1", requests) == [[1]]


@HAS_V1
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.7, "top_k": 1}], ids=["greedy", "random"]
)
def test_a_step_with_drafts_launches_nothing_on_the_310p(settings):
    requests = drafting_requests(**settings)
    with pytest.raises(LaunchError, match="Ascend310P3"):
        on_patched_host("310p", sample, "v1", requests, without=["v1_no_triton"])
    assert on_patched_host("310p", tokens_and_launches, requests) == (DRAFTED, [])


def tokens_and_launches(requests):
    # Noted and not refused, so that no `except` can hide one.
    with launch_rules("910b") as launches:
        return sample("v1", requests), launches


def penalties_of_draft_rows(counts):
    """On a host where Triton is not installed."""
    from vllm_ascend.sample import rejection_sampler

    rejection_sampler.HAS_TRITON = False
    requests = [
        Request([3], [0], [1] * count, presence_penalty=strength)
        for count, strength in zip(counts, (0.5, 1.0, 2.0), strict=True)
    ]
    batch = V1Driver(requests, 4)
    process = batch.rejection_sampler.apply_logits_processors
    return process(torch.zeros(sum(counts), 4), batch.metadata, batch.spec_metadata)[:, 0].tolist()


@pytest.mark.vllm_ascend(">=0.23,<0.31")
def test_without_triton_each_draft_gets_its_own_requests_penalties():
    assert on_host("310p", penalties_of_draft_rows, [2, 0, 1]) == [-0.5, -1, -2]
    with pytest.raises(RuntimeError, match="size"):
        on_host("310p", penalties_of_draft_rows, [2, 0, 3])
    assert on_patched_host("310p", penalties_of_draft_rows, [2, 0, 1]) == [-0.5, -0.5, -2]
    assert on_patched_host("310p", penalties_of_draft_rows, [2, 0, 3]) == [-0.5] * 2 + [-2] * 3


def sample_on_the_last_of_four_ranks():
    """Its real head and logits processor, with `enable_reduce_sample`."""
    from types import SimpleNamespace

    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
    from vllm_ascend.ascend_config import get_ascend_config

    parallel_state._TP = SimpleNamespace(world_size=4, rank_in_group=3)
    get_ascend_config().enable_reduce_sample = True
    head = ParallelLMHead(50_257, 2, params_dtype=torch.float32, prefix="lm_head")
    head.weight.data.zero_()
    logits = LogitsProcessor(50_257)(head, torch.zeros(1, 2))
    request = Request([1], [7, 37_730], presence_penalty=1.0, bad_words=[[50_256], [9]])
    batch = V1Driver([request], 50_257)
    (row,) = batch.sampler.apply_logits_processors(logits, batch.metadata, False)
    return {37_728 + column: row[column].item() for column in row.nonzero().flatten().tolist()}


@pytest.mark.vllm_ascend(">=0.23,<0.30")
def test_the_last_ranks_trimmed_slice_is_penalised_at_the_right_tokens():
    right = {37_730: -1, 50_256: -torch.inf}
    pads = ["v1_reduce_sample"]  # with it, no slice is trimmed
    assert on_patched_host("910b", sample_on_the_last_of_four_ranks, without=pads) == right
    without = [*pads, "v1_bad_words", "v1_penalties", "v1_rejection_penalties"]
    with contextlib.suppress(IndexError):  # an id past the slice
        assert on_patched_host("910b", sample_on_the_last_of_four_ranks, without=without) != right


@pytest.mark.vllm_ascend(">=0.35")
def test_the_prompt_does_not_start_a_bad_word_on_the_310p():
    requests = [Request([5], [10], bad_words=[[5, 10, 0]]), Request([5], [10], bad_words=[[10, 0]])]
    assert on_host("310p", sample, "v2", requests) == [[1], [1]]
    assert on_patched_host("310p", sample, "v2", requests) == [[0], [1]]
