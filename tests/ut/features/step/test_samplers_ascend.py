"""The step through each release's real samplers, beside that release's own step."""

import copy
import os
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch

from ascend_patches.features.step import batches, costs, ops, reference
from ascend_patches.features.step.ops import narrow
from ascend_patches.harness.checks import check_of
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.request import Request
from ascend_patches.patching.process import manager
from tests.support.host import on_host
from tests.support.patched_host import on_patched_host
from tests.support.sampling_paths import DRIVERS, path

VOCAB = 64
PATHS = [
    path("v1", "910b"),
    path("v1", "310p"),
    path("v2", "910b", releases=">=0.25"),
    path("v2", "310p"),
]


def patch_of(runner, profile):
    return "v2_step_310p" if (runner, profile) == ("v2", "310p") else f"{runner}_step"


def step(runner, requests, logits, mode=None, steps=1):
    """Return the last output, each step's tokens, and whether our step drew them."""
    torch.manual_seed(0)
    with (
        mock.patch.object(costs, "is_worth_it", return_value=True),
        mock.patch.object(ops, "sample", wraps=ops.sample) as ours,
    ):
        driver, tokens = DRIVERS[runner](copy.deepcopy(requests), logits.shape[1]), []
        if mode:
            driver.sampler.logprobs_mode = mode
            getattr(driver.sampler, "topk_topp_sampler", driver.sampler).logprobs_mode = mode
            driver.rejection_sampler.is_processed_logprobs_mode = True
        for _ in range(steps):
            tokens.append(driver.sample(logits.clone()))
            driver.advance(tokens[-1])
        output = driver.step(logits.clone())
    return output.logprobs_tensors and tuple(output.logprobs_tensors), tokens, ours.called


def with_and_without(runner, profile, *arguments, **options):
    return [
        on_patched_host(profile, step, runner, *arguments, without=without, **options)
        for without in ([], [patch_of(runner, profile)])
    ]


def run_the_check(patch_id):
    check = check_of(next(patch for patch in manager().patches if patch.id == patch_id))
    with (
        mock.patch.object(ops, "sample", wraps=ops.sample) as ours,
        mock.patch.object(narrow, "_with_triton", wraps=narrow._with_triton) as kernels,
    ):
        for case in check.cases(CPU):
            case.run()
    return ours.call_count, kernels.call_count


@pytest.mark.parametrize(("runner", "profile"), PATHS)
def test_the_check_passes_on_our_step(runner, profile):
    steps, in_kernels = on_patched_host(profile, run_the_check, patch_of(runner, profile))
    assert steps >= 3
    assert in_kernels == 0 if profile == "310p" else in_kernels >= steps


@pytest.mark.parametrize(("runner", "profile"), PATHS)
def test_seeded_and_greedy_requests_keep_their_tokens_among_others(runner, profile):
    options = [
        batches.DEFAULT,
        {"temperature": 1.5, "top_k": 30, "seed": 1, "presence_penalty": 2.0},
        {"temperature": 1.0, "top_p": 0.9},
        {"temperature": 2.0, "seed": 2},
        {"frequency_penalty": 2.0, "logit_bias": {5: 9.0}, "bad_words": [[5, 5]]},
    ]
    requests, logits = batches.requests_of(options, 5), batches.long_tailed(5, VOCAB, torch.float16)
    ours, theirs = with_and_without(runner, profile, requests, logits, steps=4)
    assert ours[2]
    for row in (1, 3, 4):
        tokens = [each[row] for each in ours[1]]
        assert tokens == [each[row] for each in theirs[1]]
        assert tokens != tokens[:1] * 4


@pytest.mark.parametrize("penalty", [0.0, 2.0])
@pytest.mark.parametrize(("runner", "profile"), PATHS)
def test_greedy_draft_tokens_get_the_releases_tokens(runner, profile, penalty):
    """Each row favours small ids, and a penalty rules out those that were said."""
    proposals = ([1, 2, 3], [], [0, 0], [1, 9], [0])
    requests = [Request([9], [0], list(drafts), presence_penalty=penalty) for drafts in proposals]
    logits = torch.linspace(0, -1, VOCAB).repeat(13, 1)
    ours, theirs = with_and_without(runner, profile, requests, logits)
    assert ours[2]
    assert ours[1] == theirs[1]
    assert ours[1][0][0] == ([1, 2, 3, 4] if penalty else [0])


def accepted_and_replaced(runner):
    mock.patch.object(costs, "is_worth_it", return_value=True).start()  # in a process of its own
    logits = batches.long_tailed(1, VOCAB, torch.float32)
    request = Request(output=[1], drafts=[int(logits.argmax())], **batches.DEFAULT)
    driver = DRIVERS[runner]([copy.deepcopy(request) for _ in range(16)], VOCAB)
    torch.manual_seed(0)
    said = [tokens for _ in range(30) for tokens in driver.sample(logits.repeat(32, 1))]
    assert all((len(tokens) == 2) == (tokens[0] == request.drafts[0]) for tokens in said)
    expected = reference.probabilities(logits, batches.options_of([request], VOCAB).of_rows([0]))[0]
    return torch.tensor([tokens[0] for tokens in said]).bincount(minlength=VOCAB) / len(
        said
    ), expected


@pytest.mark.parametrize(("runner", "profile"), PATHS)
def test_draft_tokens_leave_the_distribution_as_it_is(runner, profile):
    shares, expected = on_patched_host(profile, accepted_and_replaced, runner)
    assert (shares - expected).abs().max() < 0.07
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("drafts", [[], [0, 7]], ids=["no_drafts", "drafts"])
@pytest.mark.parametrize(("runner", "profile"), [*PATHS[::2], PATHS[3]])
def test_raw_logprobs_are_the_releases_and_ignore_penalties(runner, profile, drafts):
    requests = [Request([9], [1], list(drafts), presence_penalty=0.1, logprobs=n) for n in (3, 1)]
    logits = torch.linspace(0, -20, VOCAB) * torch.arange(1, 3 + 2 * len(drafts))[:, None]
    ours, theirs = with_and_without(runner, profile, requests, logits, steps=0)
    # With draft tokens, the rows after a request's last token are never read.
    read = [0, 1, 3, 4] if drafts and len(ours[0][0]) == 6 else slice(None)
    for actual, expected in zip(ours[0][:3], theirs[0][:3], strict=True):
        torch.testing.assert_close(actual[read], expected[read], check_dtype=profile != "310p")
    assert ours[0][3:] == theirs[0][3:]


@pytest.mark.parametrize(
    "drafts", [[], pytest.param([0], marks=pytest.mark.vllm(">=0.14"))], ids=["no_drafts", "drafts"]
)
@pytest.mark.parametrize(("runner", "profile"), PATHS[:3])
def test_processed_logprobs_follow_the_penalties_and_the_filters(runner, profile, drafts):
    options = [batches.DEFAULT, {}, {"temperature": 1.5}, {"temperature": 2.0, "top_k": 2}]
    if not drafts:
        options += [batches.DEFAULT | {"seed": 1}, {"temperature": 1.0, "top_p": 0.6}]
    shared = {"drafts": drafts, "logprobs": 3, "presence_penalty": 0.3}
    requests = [Request([9], [0], **shared, **own) for own in options]
    logits = torch.linspace(0, -40, VOCAB).repeat(sum(r.rows for r in requests), 1)
    found, _, is_ours = on_patched_host(
        profile, step, runner, requests, logits, "processed_logprobs", steps=0
    )
    logits[:, 0] -= 0.3
    expected = reference.probabilities(logits, batches.options_of(requests, VOCAB)).log().float()
    greedy = slice(requests[0].rows, 2 * requests[0].rows)
    expected[greedy] = logits[greedy].log_softmax(1)
    assert is_ours
    torch.testing.assert_close(found[1], expected.gather(1, found[0].long()))
    torch.testing.assert_close(found[1][:, 1:], expected.topk(3).values)


@pytest.mark.parametrize(("runner", "profile"), PATHS)
def test_a_seed_with_draft_tokens_goes_to_the_release(runner, profile):
    seeded = batches.DEFAULT | {"seed": 3, "drafts": [1]}
    requests = batches.requests_of([seeded, batches.DEFAULT, batches.DEFAULT], 3)
    logits = batches.long_tailed(sum(r.rows for r in requests), VOCAB, torch.float32)
    assert not on_patched_host(profile, step, runner, requests, logits)[2]


def audit_some_steps(runner, patch_id, drafts, is_sabotaged):
    from ascend_patches.core import runtime
    from ascend_patches.patching import audit

    with mock.patch.dict(os.environ, ASCEND_PATCHES_AUDIT="1"):
        manager.cache_clear()
        manager().start()
    draw = ops.draw_narrow
    if is_sabotaged:  # its tokens are allowed, but ignore the random numbers
        ops.draw_narrow = lambda logits, group, noise, kind: draw(logits, group, noise * 0, kind)
    requests = batches.requests_of([batches.DEFAULT | {"drafts": drafts, "temperature": 2.0}], 2)
    logits = batches.long_tailed(2 + 2 * len(drafts), VOCAB, torch.float32)
    step(runner, requests, logits, steps=3)
    audit._comparisons(os.getpid()).join()
    return runtime.audited[patch_id], runtime.mismatched[patch_id]


@pytest.mark.parametrize("drafts", [[], [1]], ids=["no_drafts", "drafts"])
@pytest.mark.parametrize(("runner", "profile"), PATHS)
def test_the_audit_passes_the_step_and_finds_a_biased_draw(runner, profile, drafts):
    arguments = (profile, audit_some_steps, runner, patch_of(runner, profile), drafts)
    assert on_host(*arguments, False) == (4, 0)
    assert on_host(*arguments, True)[1] >= 3


SITE = """
format: 1
tested: {vllm: ">=0.13,<0.36"}
patches:
  - id: site_temperature
    symptom: A test.
    why: A test.
    targets:
      - target: %s
        params: [...]
        wrap: tests.ut.features.step.test_samplers_ascend:pass_on
"""
TEMPERATURE = {
    "v1": "vllm.v1.sample.sampler:Sampler.apply_temperature",
    "v2": "vllm.v1.worker.gpu.sample.states:SamplingStates.apply_temperature",
}


def pass_on(original, *args, **kwargs):
    return original(*args, **kwargs)


def calls_of_the_site_patch(runner):
    from ascend_patches.core import runtime

    manager.cache_clear()
    manager().start()
    step(runner, batches.requests_of([batches.DEFAULT], 1), torch.zeros(1, VOCAB), steps=0)
    return runtime.calls["site_temperature"], runtime.calls[f"{runner}_step"]


@pytest.mark.parametrize(("runner", "profile"), PATHS[::2])
def test_a_sites_patch_inside_the_sampler_is_not_bypassed(runner, profile, tmp_path: Path):
    (registry := tmp_path / "site.yaml").write_text(SITE % TEMPERATURE[runner])
    env = {"ASCEND_PATCHES_REGISTRY": str(registry)}
    assert on_host(profile, calls_of_the_site_patch, runner, env=env) == (1, 1)


def with_a_processor_that_counts_its_calls():
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

    class Counting(LogitsProcessor):
        def __init__(self):
            self.calls = Counter()

        def apply(self, logits, ctx):
            for row, slot in enumerate(ctx.idx_mapping_np.tolist()):
                self.calls[slot] += 1
                logits[row, self.calls[slot]] += 1000
            return logits

    driver = DRIVERS["v2"](
        [Request(output=[0], seed=s, **batches.DEFAULT) for s in (1, None)], VOCAB
    )
    driver.sampler.logits_processors.append(Counting())
    driver.sampler.needs_logits_processing[:] = True
    with mock.patch.object(costs, "is_worth_it", return_value=True):
        return [driver.sample(torch.zeros(2, VOCAB)) for _ in range(2)]


@pytest.mark.vllm(">=0.35")
def test_a_custom_processor_sees_a_seeded_row_once_a_step():
    assert on_patched_host("910b", with_a_processor_that_counts_its_calls) == [
        [[1], [1]],
        [[2], [2]],
    ]
