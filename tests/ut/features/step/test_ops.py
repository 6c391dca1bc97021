from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from ascend_patches_testbed.record import Record

from ascend_patches.core import runtime
from ascend_patches.core.profiles import PROFILES
from ascend_patches.device.launch import Launcher
from ascend_patches.features.step import audit, check, costs, ops, plan, reference, warm_up
from ascend_patches.features.step.columns import OPERATION
from ascend_patches.features.step.ops import drafts, logprobs
from tests.support.fixtures.ops import DEVICE
from tests.support.sabotage import sabotaged

# Just long enough for the kernels, and no multiple of any block.
VOCAB = 4203
# Temperature, top-k, top-p and min-p.
ROWS = {
    "default": (0.7, 20, 0.8, 0),
    "top-k": (1.3, 5, 1, 0),
    "top-k and min-p": (0.9, 12, 0.95, 0.1),
    "tiny top-p": (1, 8, 1e-9, 0),
    "top-p": (1, None, 0.9, 0),
    "low top-p": (1.5, None, 0.3, 0),
    "top-p and min-p": (2, None, 0.8, 0.05),
    "min-p": (1.2, None, 1, 0.02),
    "temperature": (0.8, None, 1, 0),
    "greedy": (0, None, 1, 0),
}


@pytest.fixture(autouse=True)
def _any_size_is_worth_it(mocker):
    mocker.patch.object(costs, "is_worth_it", return_value=True)


def options_of(rows, vocab, seeded=()):
    columns = np.array([(t, k or vocab, p, m) for t, k, p, m in rows], np.float32).T
    return plan.Options(*columns, np.isin(np.arange(len(rows)), seeded))


def tied(rows, vocab, seed=0):
    """A long tail in steps of a quarter, so that many logits tie."""
    ranks = torch.rand(rows, vocab, generator=torch.Generator().manual_seed(seed)).argsort(1)
    return (-5 * ranks.log1p()).round() / 4


def sample(logits, options, seed=0, dtype=torch.int32):
    torch.manual_seed(seed)
    planned = plan.make(options, logits.shape[1], DEVICE)
    return ops.sample(logits.to(DEVICE), planned, dtype).cpu().long()


@contextmanager
def in_torch():
    with runtime.in_torch([OPERATION]):
        yield


def assert_drawn_from(tokens, expected):
    counts = torch.bincount(tokens, minlength=len(expected)).double()
    assert not counts[expected == 0].any()
    # In order of probability, a wrong edge or a wrong tail moves the running sum.
    order = expected.argsort()
    gap = (counts / len(tokens) - expected)[order].cumsum(0).abs().max()
    assert gap < 2 / len(tokens) ** 0.5
    assert counts[expected * len(tokens) > 15].all()


@pytest.mark.parametrize("name", ROWS)
def test_tokens_follow_the_distribution(name):
    logits, draws = tied(1, 600), 2000
    expected = reference.probabilities(logits, options_of([ROWS[name]], 600))[0]
    assert_drawn_from(
        sample(logits.expand(draws, -1), options_of([ROWS[name]] * draws, 600)), expected
    )


def test_a_mixed_batch_gives_each_row_its_own_distribution():
    logits, draws = tied(len(ROWS), 600), 300
    expected = reference.probabilities(logits, options_of([*ROWS.values()], 600))
    tokens = sample(logits.repeat(draws, 1), options_of([*ROWS.values()] * draws, 600))
    for drawn, probabilities in zip(tokens.view(draws, -1).T, expected, strict=True):
        assert_drawn_from(drawn, probabilities)


@pytest.mark.parametrize("top_k", [1, 20, 50, 300, 1024])
def test_evenly_spread_random_numbers_give_the_exact_probabilities(top_k):
    logits, draws = (tied(1, 9001) + torch.rand(9001).round() / 8).bfloat16(), 500
    options = options_of([(2, top_k, 0.9, 0)] * draws, 9001)
    uniforms = (torch.arange(draws, device=DEVICE) + 0.5) / draws
    planned = plan.make(options, 9001, DEVICE)
    with in_torch():
        tokens = ops.draw(logits.to(DEVICE).expand(draws, -1), planned, uniforms, torch.int64)
    expected = reference.probabilities(logits, options.of_rows([0]))[0]
    assert (tokens.cpu().bincount(minlength=9001) / draws - expected).abs().max() <= 1.01 / draws


def test_top_p_is_exact_when_every_logit_ties():
    tokens = sample(torch.zeros(1500, 1024), options_of([(1, None, 0.5, 0)] * 1500, 1024))
    assert_drawn_from(tokens, (torch.arange(1024) >= 512) / 512)


def hard_rows(vocab):
    logits = tied(8, vocab)
    logits[0], logits[1], logits[2] = torch.nan, -torch.inf, 0
    logits[3, 7], logits[4, 9], logits[5, 2:] = torch.nan, torch.inf, -torch.inf
    logits[6, -3:], logits[7, 128:140] = 30, 30
    return logits


@pytest.mark.parametrize("name", ["top-k", "top-p", "temperature"])
def test_nan_infinity_and_bans_give_a_token_that_is_allowed(backend, name):
    logits, options = hard_rows(VOCAB), options_of([ROWS[name]] * 8, VOCAB)
    tokens = sample(logits, options)
    with in_torch():
        assert tokens.tolist() == sample(logits, options).tolist()
    assert all(0 <= token < VOCAB for token in tokens)
    assert tokens[4] == 9
    expected = reference.probabilities(logits, options)
    assert all(expected[row, tokens[row]] > 0 for row in (2, 3, 5, 6, 7))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_both_back_ends_give_the_same_tokens_and_leave_the_generator_alike(backend, dtype):
    padded = (tied(len(ROWS), VOCAB + 21, seed=1) * 0.7).to(dtype)
    padded[:, VOCAB:] = 99
    before, options = padded.clone(), options_of([*ROWS.values()], VOCAB)
    padded = padded.to(DEVICE)
    with_kernels = sample(padded[:, :VOCAB], options, 3).tolist(), torch.rand(1, device=DEVICE)
    with in_torch():
        with_torch = sample(padded[:, :VOCAB], options, 3).tolist(), torch.rand(1, device=DEVICE)
    assert with_kernels == with_torch
    assert padded.cpu().equal(before)


@pytest.mark.parametrize(
    ("count", "mode"), [(0, "raw_logprobs"), (5, "raw_logprobs"), (3, "raw_logits")]
)
def test_logprobs_and_ranks(backend, count, mode):
    logits = tied(3, VOCAB).bfloat16()
    logits[2, 2:] = -torch.inf
    tokens = torch.tensor([logits[0].argmax(), 77, 5], dtype=torch.int32)
    found = logprobs.of_tokens(logits.to(DEVICE), tokens.to(DEVICE), count, mode)
    ids, scores, ranks = (part.cpu() for part in found)
    expected = logits.float().log_softmax(1) if mode == "raw_logprobs" else logits.float()
    assert (ids.dtype, ranks.dtype) == (torch.int32, torch.int64)
    assert ids[:, 0].equal(tokens)
    assert all(len(set(row)) == count for row in ids[:, 1:].tolist())
    torch.testing.assert_close(scores, expected.gather(1, ids.long()))
    torch.testing.assert_close(scores[:, 1:], expected.topk(count).values)
    assert ranks.equal((logits >= logits.gather(1, tokens[:, None].long())).sum(1))


@pytest.mark.parametrize(("count", "mode"), [(3, "processed_logprobs"), (60, "processed_logits")])
@pytest.mark.parametrize(
    "names", [ROWS, ["default"], ["min-p"], ["greedy"]], ids=lambda n: "+".join(n)[:9]
)
def test_processed_logprobs_and_ranks(backend, names, count, mode):
    rows = [ROWS[name] for name in names if ROWS[name][1] or ROWS[name][2] == 1]
    logits, options = tied(len(rows), VOCAB).bfloat16(), options_of(rows, VOCAB)
    planned, on_device = plan.make(options, VOCAB, DEVICE, mode), logits.to(DEVICE)
    tokens = ops.sample(on_device, planned, torch.int32)
    found = ops.score(on_device, on_device, planned, tokens, count, mode)
    ids, scores, ranks = (part.cpu() for part in found)
    temperature = torch.from_numpy(options.temperature)[:, None]
    dropped = (reference.probabilities(logits, options) == 0) & (temperature > 0)
    expected = (logits / temperature.where(temperature > 0, 1)).masked_fill(dropped, -torch.inf)
    expected = expected.log_softmax(1) if mode.endswith("logprobs") else expected
    assert ids[:, 0].equal(tokens.cpu())
    assert all(len(set(row)) == count for row in ids[:, 1:].tolist())
    torch.testing.assert_close(scores, expected.gather(1, ids.long()))
    torch.testing.assert_close(scores[:, 1:], expected.topk(count).values)
    assert ranks.equal((expected >= expected.gather(1, ids[:, :1].long())).sum(1))


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("name", ROWS)
def test_the_audit_passes_right_draws_and_no_others(backend, name):
    logits = torch.cat([tied(12, 600), hard_rows(600)]).to(DEVICE)
    planned = plan.make(options_of([ROWS[name]] * 20, 600), 600, DEVICE)
    uniforms = torch.rand(planned.uniforms, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    right, worst = ops.draw(logits, planned, uniforms, torch.int32), logits.argmin(1)

    def verdicts(tokens):
        return [audit._start(row, logits, planned, uniforms, tokens)() for row in range(20)]

    assert verdicts(right)[:12] == [0] * 12
    assert not any(verdicts(right))
    assert verdicts(right + 600)[:12] == [1] * 12
    assert verdicts(worst)[:12] == [name != "temperature"] * 12


def test_draft_tokens_stand_until_the_first_that_was_not_drawn():
    counts = np.array([2, 0, 3, 1, 2])
    layout = drafts.layout(counts, counts.cumsum() - counts, 4, DEVICE)
    proposed = torch.tensor([1, 2, 5, 6, 7, -1, 0, 4], device=DEVICE)
    drawn = torch.tensor([1, 2, 3, 1, 5, 9, 7, 8, 2, 3, 6, 4, 4], device=DEVICE)
    assert drafts.accept(drawn, proposed, layout).tolist() == [
        [1, 2, 3, -1], [1, -1, -1, -1], [5, 9, -1, -1], [2, -1, -1, -1], [6, -1, -1, -1],
    ]  # fmt: skip


def test_seeded_rows_and_extreme_limits_are_left_to_the_release():
    rows = [ROWS["default"]] * 4 + [(1, 1025, 1, 0), (1, None, 0.2, 0), ROWS["greedy"]]
    planned = plan.make(options_of(rows, VOCAB, seeded=[1, 6]), VOCAB, DEVICE)
    assert planned.left.tolist() == [1, 4, 5]
    theirs = torch.tensor([-1, -4, -5], device=DEVICE)
    tokens = ops.sample(tied(7, VOCAB).to(DEVICE), planned, torch.int64, theirs)
    assert tokens.clamp(max=0).tolist() == [0, -1, 0, 0, -4, -5, 0]


def test_a_small_batch_is_left_to_the_release_by_what_ranks_agree_on(mocker):
    def served():
        batches = (("default", 1), ("top-p", 1), ("top-p", 256), ("temperature", 1))
        options = (options_of([ROWS[name]] * count, 151_936) for name, count in batches)
        return [bool(plan.make(each, 151_936, DEVICE)) for each in options]

    mocker.stopall()
    mocker.patch.object(runtime, "profile", PROFILES["910b"])
    with in_torch():
        assert served() == [True, True, True, False]
    mocker.patch.object(runtime, "passed_over", {OPERATION})
    assert served() == [False, False, True, False]


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_warm_up_launches_every_form_that_a_step_does_and_draws_nothing(backend):
    forms, launch = [], Launcher.__call__

    def note(launcher, programs, *leading):
        forms.append((launcher._kernel, *(x.dtype for x in leading if torch.is_tensor(x))))
        launch(launcher, programs, *leading)

    state = torch.get_rng_state()
    with mock.patch.object(Launcher, "__call__", note):
        warm_up.launch_everything.__wrapped__(VOCAB, torch.float32, torch.int32, DEVICE)
        assert torch.get_rng_state().equal(state)
        at_start, logits = len(forms), tied(2, VOCAB)
        tokens = sample(logits, options_of([ROWS["top-k"], ROWS["top-p"]], VOCAB))
        logprobs.of_tokens(logits.to(DEVICE), tokens.int().to(DEVICE), 2, "raw_logits")
    assert set(forms[at_start:]) == set(forms[:at_start])


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_a_310p_sorts_no_whole_row_and_never_scatters(backend):
    logits, sort, lengths = tied(len(ROWS), 32_000).half().to(DEVICE), torch.Tensor.sort, []

    def note(values, **options):
        lengths.append(values.shape[1])
        assert values.is_floating_point()
        return sort(values, **options)

    planned = plan.make(options_of([*ROWS.values()], 32_000), 32_000, DEVICE)
    with Record("310p") as record, mock.patch.object(torch.Tensor, "sort", note):
        tokens = ops.sample(logits, planned, torch.int32)
        for mode in ("raw_logprobs", "processed_logprobs"):
            ops.score(logits, logits, planned, tokens, 5, mode)
    assert max(lengths) < 2000
    assert "scatter_" not in {call.operator for call in record.calls}


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_a_step_never_waits_for_the_device(backend, mode, mocker):
    """A tensor on this device has no values, so any look at one raises an error."""
    mocker.patch.object(Launcher, "__call__")
    mocker.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor)
    mocker.patch("ascend_patches.device.launch._cores_of", return_value=4)
    logits = torch.empty(len(ROWS), VOCAB, device="meta")
    planned = plan.make(options_of([*ROWS.values()], VOCAB), VOCAB, logits.device)
    tokens = ops.sample(logits, planned, torch.int32)
    ids, _, _ = ops.score(logits, logits, planned, tokens, 5, mode)
    layout = drafts.layout(np.array([4, 4]), np.array([0, 4]), 5, logits.device)
    assert (ids.shape, drafts.accept(tokens, tokens, layout).shape) == ((10, 6), (2, 5))
    with pytest.raises(NotImplementedError):
        tokens.tolist()


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(
    ("kernel", "argument"),
    [("pick_token", 5), ("try_tokens", 9), ("report_logprobs", 7), ("report_logprobs", 0)],
    ids=["a narrow token", "a wide token", "a logprob", "a write to the logits"],
)
def test_the_self_check_finds_a_kernel_that_spoils(backend, kernel, argument):
    def spoil(tensor, launch):
        tensor[0].add_(1)

    with sabotaged(spoil, kernel=kernel, argument=argument), pytest.raises(AssertionError):
        check.compare_draws(VOCAB, torch.float32, DEVICE)
