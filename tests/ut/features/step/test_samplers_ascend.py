"""The step through each release's real samplers, beside that release's own step."""

import copy
import functools
import os
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from ascend_patches.core import runtime
from ascend_patches.features.step import check, handing_back, reference, rows
from ascend_patches.features.step.check import CHAT
from ascend_patches.features.step.with_kernels import KernelRows
from ascend_patches.features.step.with_torch import TorchRows
from ascend_patches.harness.checks import check_of
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.request import Request
from ascend_patches.patching.process import manager
from tests.support.host import on_host
from tests.support.patched_host import on_patched_host
from tests.support.sampling_paths import DRIVERS, path
from tests.ut.features.step.rig import options_of

VOCAB = 64
PATHS = [
    path("v1", "910b"),
    path("v1", "310p"),
    path("v2", "910b", releases=">=0.25"),
    path("v2", "310p"),
]


def patch_of(runner, profile):
    return "v2_step_310p" if (runner, profile) == ("v2", "310p") else f"{runner}_step"


def serve_short_rows():
    """In a process of its own. A 910B then takes the kernels."""
    handing_back.SHORTEST_ROW, rows.KERNEL_VOCABULARIES = 1, range(5000)


def options_by_row(requests):
    kinds = [(r.temperature, r.top_k, r.top_p or 1, 0) for r in requests for _ in range(r.rows)]
    return options_of(kinds, VOCAB)


def step(runner, requests, logits, mode=None, steps=1):
    """Return the last output, each step's tokens, and whether our step drew them."""
    torch.manual_seed(0)
    np.random.seed(0)
    serve_short_rows()
    with mock.patch.object(rows, "sample", wraps=rows.sample) as ours:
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
    cases = check_of(next(p for p in manager().patches if p.id == patch_id)).cases(CPU)
    with mock.patch.object(rows, "sample", wraps=rows.sample) as ours:
        for case in cases:
            case.run()
    return [type(call.args[0]).__name__ for call in ours.call_args_list]


@pytest.mark.parametrize(("runner", "profile"), PATHS)
def test_the_check_passes_on_our_step(runner, profile):
    steps = on_patched_host(profile, run_the_check, patch_of(runner, profile))
    assert steps == (["TorchRows"] * 3 if profile == "310p" else ["KernelRows"] * 4)


@pytest.mark.parametrize(("runner", "profile"), PATHS)
def test_seeded_and_greedy_requests_keep_their_tokens_among_others(runner, profile):
    options = [
        CHAT,
        {"temperature": 1.5, "top_k": 30, "seed": 1, "presence_penalty": 2.0},
        {"temperature": 1.0, "top_p": 0.9},
        {"temperature": 2.0, "seed": 2},
        {"frequency_penalty": 2.0, "logit_bias": {5: 9.0}, "bad_words": [[5, 5]]},
    ]
    requests, logits = check.requests_of(options, 5), check.long_tailed(5, VOCAB, torch.float16)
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
    serve_short_rows()
    runtime.pass_over(["step"])  # the interpreter is too slow for so many rows
    logits = check.long_tailed(1, VOCAB, torch.float32)
    request = Request(output=[1], drafts=[int(logits.argmax())], **CHAT)
    driver = DRIVERS[runner]([copy.deepcopy(request) for _ in range(16)], VOCAB)
    torch.manual_seed(0)
    said = [tokens for _ in range(30) for tokens in driver.sample(logits.repeat(32, 1))]
    assert all((len(tokens) == 2) == (tokens[0] == request.drafts[0]) for tokens in said)
    expected = reference.probabilities(logits, options_by_row([request]).of_rows([0]))[0]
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
        torch.testing.assert_close(actual[read], expected[read], check_dtype=False)
    assert ours[0][3:] == theirs[0][3:]


@pytest.mark.parametrize(
    "drafts", [[], pytest.param([0], marks=pytest.mark.vllm(">=0.14"))], ids=["no_drafts", "drafts"]
)
@pytest.mark.parametrize(("runner", "profile"), PATHS[:3])
def test_processed_logprobs_follow_the_penalties_and_the_filters(runner, profile, drafts):
    options = [CHAT, {}, {"temperature": 1.5}, {"temperature": 2.0, "top_k": 2}]
    if not drafts:
        options += [CHAT | {"seed": 1}, {"temperature": 1.0, "top_p": 0.6}]
    shared = {"drafts": drafts, "logprobs": 3, "presence_penalty": 0.3}
    requests = [Request([9], [0], **shared, **own) for own in options]
    logits = torch.linspace(0, -40, VOCAB).repeat(sum(r.rows for r in requests), 1)
    found, _, is_ours = on_patched_host(
        profile, step, runner, requests, logits, "processed_logprobs", steps=0
    )
    logits[:, 0] -= 0.3
    expected = reference.probabilities(logits, options_by_row(requests)).log().float()
    greedy = slice(requests[0].rows, 2 * requests[0].rows)
    expected[greedy] = logits[greedy].log_softmax(1)
    assert is_ours
    torch.testing.assert_close(found[1], expected.gather(1, found[0].long()))
    torch.testing.assert_close(found[1][:, 1:], expected.topk(3).values)


@pytest.mark.parametrize("drafts", [[0, 1], []], ids=["its_own_drafts", "only_others"])
@pytest.mark.parametrize(("runner", "profile"), PATHS)
def test_a_seed_keeps_its_tokens_with_draft_tokens_and_the_batch_is_still_ours(
    runner, profile, drafts
):
    seeded = {"temperature": 2.0, "top_k": 6, "seed": 3, "drafts": drafts, "min_tokens": 50}
    options = [CHAT | {"drafts": [1]}, seeded, {}, seeded | {"seed": 4, "presence_penalty": 0.5}]
    requests = check.requests_of(options, 4)
    logits = torch.linspace(0, -30, VOCAB).repeat(sum(r.rows for r in requests), 1)
    ours, theirs = with_and_without(runner, profile, requests, logits, steps=4)
    assert ours[2]
    assert [step[1:] for step in ours[1]] == [step[1:] for step in theirs[1]]
    assert len({tuple(step[row]) for step in ours[1] for row in (1, 3)}) > 2


def unseeded_tokens(runner, seed):
    serve_short_rows()
    # Each runner's own source: V2 gives a request its seed from numpy's generator.
    torch.manual_seed(seed if runner == "v1" or runtime.profile.name == "310p" else 0)
    np.random.seed(seed if runner == "v2" else 0)
    driver = DRIVERS[runner](check.requests_of([{"temperature": 1.0}], 6), VOCAB)
    return driver.sample(torch.zeros(6, VOCAB))


@pytest.mark.parametrize(("runner", "profile"), PATHS)
def test_the_releases_own_source_decides_the_unseeded_draws(runner, profile):
    first, again, other = (on_patched_host(profile, unseeded_tokens, runner, s) for s in (1, 1, 2))
    assert first == again != other
    assert len(set(map(tuple, first))) > 3


def audit_some_steps(runner, patch_id, drafts, is_sabotaged):
    from ascend_patches.patching import audit

    with mock.patch.dict(os.environ, ASCEND_PATCHES_AUDIT="1"):
        manager.cache_clear()
        manager().start()
    for kind in (KernelRows, TorchRows) * is_sabotaged:  # allowed, but not by the random numbers
        kind.draw = lambda self, *a, draw=kind.draw: draw(self, *a).copy_(self.logits.argmax(1))
    requests = check.requests_of([{"drafts": drafts, "temperature": 2.0, "top_k": 20}], 2)
    logits = check.long_tailed(2 + 2 * len(drafts), VOCAB, torch.float32)
    step(runner, requests, logits, steps=3)
    audit._comparisons(os.getpid()).join()
    return runtime.audited[patch_id], runtime.mismatched[patch_id]


@pytest.mark.parametrize("drafts", [[], [1]], ids=["no_drafts", "drafts"])
@pytest.mark.parametrize(("runner", "profile"), PATHS)
def test_the_audit_passes_the_step_and_finds_a_biased_draw(runner, profile, drafts):
    arguments = (profile, audit_some_steps, runner, patch_of(runner, profile), drafts)
    assert on_host(*arguments, False) == (4, 0)
    assert on_host(*arguments, True)[1] >= 1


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

    manager.cache_clear()
    manager().start()
    step(runner, check.requests_of([CHAT], 1), torch.zeros(1, VOCAB), steps=0)
    return runtime.calls["site_temperature"], dict(runtime.handed_back)


@pytest.mark.parametrize(("runner", "profile"), PATHS[::2])
def test_a_sites_patch_inside_the_sampler_is_not_bypassed(runner, profile, tmp_path: Path):
    (registry := tmp_path / "site.yaml").write_text(SITE % TEMPERATURE[runner])
    env = {"ASCEND_PATCHES_REGISTRY": str(registry)}
    assert on_host(profile, calls_of_the_site_patch, runner, env=env) == (
        1,
        {(f"{runner}_step", "override"): 1},
    )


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

    driver = DRIVERS["v2"]([Request(output=[0], seed=s, **CHAT) for s in (1, None)], VOCAB)
    driver.sampler.logits_processors.append(Counting())
    driver.sampler.needs_logits_processing[:] = True
    serve_short_rows()
    tokens = [driver.sample(torch.zeros(2, VOCAB)) for _ in range(2)]
    return tokens, runtime.calls["v2_step"], dict(runtime.handed_back)


@pytest.mark.vllm(">=0.35")
def test_a_custom_processor_is_the_releases_to_run():
    tokens, served, left = on_patched_host("910b", with_a_processor_that_counts_its_calls)
    assert tokens == [[[1], [1]], [[2], [2]]]
    assert (served, left) == (0, {("v2_step", "logits processor"): 2})


def with_a_change_after_the_first_step(runner, change):
    serve_short_rows()
    driver, calls = DRIVERS[runner](check.requests_of([CHAT], 1), VOCAB), []
    driver.step(torch.zeros(1, VOCAB))
    owner = driver.sampler if runner == "v1" else driver.sampler.sampling_states
    inner = owner.apply_temperature

    def theirs(*arguments):
        calls.append(1)
        return inner(*arguments[-3:])

    if change == "an instance's method":
        owner.apply_temperature = theirs
    elif change == "a class's method":
        type(owner).apply_temperature = functools.wraps(inner)(theirs)
    else:
        driver.sampler.watermark_strength = 2.0
    driver.step(torch.zeros(1, VOCAB))
    status = next(each for each in manager().status() if each.id == f"{runner}_step")
    return len(calls), status.calls, status.handed_back


@pytest.mark.parametrize(
    ("change", "runs", "reason"),
    [
        ("an instance's method", 1, "override"),
        ("a class's method", 1, "override"),
        ("an option", 0, "sampler option"),
    ],
)
@pytest.mark.parametrize(("runner", "profile"), PATHS[::2])
def test_what_the_step_does_not_know_goes_to_the_release(runner, profile, change, runs, reason):
    found = on_patched_host(profile, with_a_change_after_the_first_step, runner, change)
    assert found == (runs, 1, {reason: 1})


def with_more_draft_rows_than_vllm_budgets(options):
    from ascend_patches.features.step import v2

    serve_short_rows()
    v2._MOST_BYTES = 3 * VOCAB * 4
    requests = check.requests_of([CHAT | {"drafts": [1]} | own for own in options], 3)
    DRIVERS["v2"](requests, VOCAB).step(check.long_tailed(6, VOCAB, torch.float16))
    return runtime.handed_back["v2_step", "too many rows"]


@pytest.mark.vllm(">=0.35")
@pytest.mark.parametrize(
    ("options", "is_left"),
    [([{"presence_penalty": 1.0}], 0), ([{}, {}, {"seed": 1}], 0), ([{"logit_bias": {1: 1.0}}], 1)],
)
def test_draft_rows_in_fp32_stay_within_what_vllm_has_profiled(options, is_left):
    assert on_patched_host("910b", with_more_draft_rows_than_vllm_budgets, options) == is_left


def tokens_while_another_comes_and_goes():
    """A request with chosen logprobs sends the step to the release, which uses the lists."""
    serve_short_rows()
    requests = [Request([9], [0], presence_penalty=2.0), Request(output=[0])]
    driver, said = DRIVERS["v2"](requests, VOCAB), []
    for nth in range(9):
        if nth % 3 == 0:
            driver.replace(1, Request(output=[0], logprob_token_ids=[1] if nth == 3 else None))
        said.append(driver.sample(torch.linspace(0, -1, VOCAB).repeat(2, 1)))
        driver.advance(said[-1])
    return [step[0][0] for step in said], runtime.calls["v2_step"], runtime.calls["v2_penalties"]


@pytest.mark.vllm(">=0.35")
@pytest.mark.parametrize(("without", "calls"), [([], 9), (["v2_penalties"], 0)])
def test_penalties_are_right_whoever_serves_the_step_and_keep_their_toggle(without, calls):
    found = on_patched_host("910b", tokens_while_another_comes_and_goes, without=without)
    assert found == (list(range(1, 10)), 6, calls)


def verdict_at(runner, vocab, spoiled):
    from ascend_patches.harness.checks import Model
    from ascend_patches.self_check import trials, verdicts
    from tests.support.sabotage import sabotaged

    patch = next(each for each in manager().patches if each.id == f"{runner}_step")
    model = Model(CPU, vocab, torch.float16, 64, uses=frozenset({runner}))
    with sabotaged(lambda tokens, _: tokens[2:3].add_(1), lambda: spoiled, "draw", 10):
        found = trials.try_patch(manager(), patch, trials.trial_of(patch), model, None)
    return verdicts.decide({patch.id: found}, {patch.id: "step"})[patch.id].text


@pytest.mark.vllm(">=0.23,!=0.26.*")
@pytest.mark.parametrize(
    ("vocab", "spoiled", "verdict"),
    [
        (1000, False, "right; the torch code serves"),
        (4201, False, "right; the kernel serves"),
        (4201, True, "failed: the kernel gives wrong results"),
    ],
)
@pytest.mark.parametrize(("runner", "profile"), PATHS[::2])
def test_the_self_check_names_what_serves(runner, profile, vocab, spoiled, verdict):
    assert on_patched_host(profile, verdict_at, runner, vocab, spoiled).startswith(verdict)


def with_a_thinking_budget(drafts):
    from ascend_patches.features.thinking import ops, v1

    serve_short_rows()
    v1._markers = lambda: ops.Markers([5], [6])
    requests = [
        Request([9], [0], [1] * drafts, **CHAT),
        Request([5], [1, 1], [0] * drafts, thinking_token_budget=2),
    ]
    driver = DRIVERS["v1"](requests, VOCAB)
    return driver.sample(torch.zeros(driver.step_rows, VOCAB))[1], runtime.calls["v1_step"]


@pytest.mark.vllm(">=0.23")
@pytest.mark.parametrize("drafts", [0, 1])
@pytest.mark.parametrize(("runner", "profile"), PATHS[:2])
def test_a_thinking_budget_acts_in_our_step(runner, profile, drafts):
    assert on_patched_host(profile, with_a_thinking_budget, drafts) == ([6], 1)


def with_entropy_verification():
    from vllm_ascend.ascend_config import get_ascend_config

    serve_short_rows()
    get_ascend_config().rejection_sampler_config.enable_entropy_verify = True
    driver = DRIVERS["v2"](check.requests_of([{"drafts": [1]}], 1), VOCAB)
    driver.step(torch.zeros(2, VOCAB))
    return dict(runtime.handed_back)


@pytest.mark.vllm(">=0.35")
def test_another_rule_of_acceptance_is_the_releases_to_run():
    assert on_patched_host("910b", with_entropy_verification) == {("v2_step", "sampler option"): 1}
