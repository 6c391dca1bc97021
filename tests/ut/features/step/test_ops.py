import os
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from ascend_patches_testbed.record import Record

from ascend_patches.core import runtime
from ascend_patches.core.profiles import PROFILES
from ascend_patches.device.launch import Launcher
from ascend_patches.errors import KernelError, PatchError
from ascend_patches.features.step import empty_rows, reference, rows, warm_up
from ascend_patches.features.step.with_kernels import KernelRows
from ascend_patches.features.step.with_torch import TorchRows
from ascend_patches.patching import audit
from tests.support.fixtures.ops import DEVICE, ON_GPU
from tests.ut.features.step.rig import VOCAB, best_of, options_of, rows_for, sample, tied

# Temperature, top-k, top-p and min-p.
KINDS = {
    "chat": (0.7, 20, 0.8, 0),
    "top-k": (1.3, 5, 1, 0),
    "top-k and min-p": (0.9, 12, 0.95, 0.1),
    "large top-k": (2, 161, 1, 0),
    "large top-k and top-p": (2, 700, 0.7, 0),
    "top-p": (1, None, 0.9, 0),
    "low top-p": (1.5, None, 0.3, 0),
    "top-p and min-p": (2, None, 0.8, 0.05),
    "min-p": (1.2, None, 1, 0.02),
    "temperature": (0.8, None, 1, 0),
    "temperature 1": (1, None, 1, 0),
    "greedy": (0, None, 1, 0),
}
ALL = list(KINDS.values())
KERNELS_ONLY = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_kind_of_row_gets_the_token_of_its_random_numbers(backend, dtype):
    logits, options = tied(len(ALL)).to(dtype), options_of(ALL)
    before = logits.clone()
    for seed in range(20 if ON_GPU else 2):
        assert sample(logits, options, 1, seed=seed)[2]() == []
    assert logits.equal(before)


@pytest.mark.large
@pytest.mark.parametrize("vocab", [151_936, 50_257])
def test_real_vocabularies_with_the_ties_of_bf16(backend, vocab):
    kinds = ALL if ON_GPU else [KINDS[name] for name in ("chat", "top-p", "temperature", "greedy")]
    # The interpreter has no bf16, and the 310P has none either.
    logits = (20 - 2 * torch.rand(len(kinds), vocab).argsort(1).log1p()).bfloat16()
    logits = logits if ON_GPU else logits.half()
    assert sample(logits, options_of(kinds, vocab), 2)[2]() == []


@pytest.mark.parametrize("name", KINDS)
def test_draws_follow_the_distribution(backend, name):
    count = 20_000 if ON_GPU else 2_000 if backend == "torch" else 12
    # Distinct logits, since the back ends may keep different ones of equal tokens.
    row = -1.6 * torch.randperm(VOCAB, generator=torch.Generator().manual_seed(1)).log1p()
    expected = reference.probabilities(row[None], options_of([KINDS[name]]))[0]
    evenly = (np.arange(count) + 0.5) / count
    tokens = sample(row.repeat(count, 1), options_of([KINDS[name]] * count), uniforms=evenly)[0]
    assert expected[tokens].all()
    best_first = row.argsort(descending=True)
    shares = tokens.bincount(minlength=VOCAB) / count
    assert (shares - expected)[best_first].cumsum(0).abs().max() < 1.7 / count**0.5


def drawable(logits, kind, count):
    evenly = (np.arange(count) + 0.5) / count
    return set(
        sample(logits.repeat(count, 1), options_of([kind] * count), uniforms=evenly)[0].tolist()
    )


def test_all_of_a_hundred_tokens_that_tie_with_the_kth_can_be_drawn(backend):
    logits, ties = torch.full((VOCAB,), -9.0), torch.arange(100) * 41
    logits[ties] = 3
    count = 100 if ON_GPU or backend == "torch" else 4
    drawn = drawable(logits, (1, 20, 1, 0), count)
    assert len(drawn) == count
    assert drawn <= set(ties.tolist())
    assert max(drawn) - min(drawn) >= 41 * 75


@KERNELS_ONLY
@pytest.mark.parametrize("top_p", [1, 0.5])
def test_the_kernels_keep_any_number_of_ties(backend, top_p):
    logits = torch.full((1, VOCAB), -9.0)
    logits[0, ::4] = 3
    options = options_of([(1, 20, top_p, 0)])
    _, (_, scores, ranks), objections = sample(logits, options, 0, "processed_logprobs")
    kept = 1051 if top_p == 1 else 526
    assert (ranks.item(), objections()) == (kept, [])
    assert scores.item() == pytest.approx(-np.log(kept))


def test_a_rows_token_does_not_depend_on_its_neighbours(backend):
    logits, first = tied(3), [0.83, 0.2, 0.4]
    for others in (KINDS["chat"], KINDS["large top-k"], KINDS["greedy"]):
        batch = sample(logits, options_of([KINDS["chat"], others, others]), uniforms=first)[0]
        assert batch[0] == sample(logits[:1], options_of([KINDS["chat"]]), uniforms=first[:1])[0]


def test_a_greedy_tie_gives_the_lowest_id(backend):
    logits = tied(1)
    logits[0, [4100, 17, 2500]] = 5
    assert sample(logits, options_of([KINDS["greedy"]]))[0].item() == 17


@pytest.mark.parametrize("top_k", [20, 700, None])
def test_a_top_p_that_rounds_to_zero_gives_the_best_token(backend, top_k):
    logits = torch.randn(1, VOCAB, generator=torch.Generator().manual_seed(0)) / 100
    assert sample(logits, options_of([(1, top_k, 1e-50, 0)]))[0] == logits.argmax()


@pytest.mark.parametrize("banned", [-torch.inf, torch.nan, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("uniform", [0, 1 - 2.0**-21])
def test_a_masked_row_never_gives_a_banned_token(backend, banned, uniform):
    logits = torch.full((len(ALL), VOCAB), banned)
    logits[:, [300, 2200]] = torch.tensor([0.0, -0.1])
    tokens = sample(logits, options_of(ALL), uniforms=[uniform] * len(ALL))[0]
    assert set(tokens.tolist()) <= {300, 2200}


def test_a_sure_token_is_drawn_though_most_blocks_hold_a_nan(backend):
    logits = tied(len(ALL))
    logits[:, 5::60], logits[:, 1234] = torch.nan, 90
    assert sample(logits, options_of(ALL))[0].tolist() == [1234] * len(ALL)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_row_with_no_token_gives_token_0_and_is_counted(backend, value, mocker):
    mocker.patch.multiple(empty_rows, AT_ONCE=1, _waiting=[])
    logits, before = torch.full((len(ALL) + 1, VOCAB), value), runtime.empty_rows
    logits[-1] = tied(1)
    assert sample(logits, options_of([*ALL, ALL[0]]))[0][:-1].tolist() == [0] * len(ALL)
    audit._comparisons(os.getpid()).join()
    assert runtime.empty_rows - before == len(ALL)


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits"])
def test_raw_logprobs_and_ranks(backend, mode):
    logits = tied(4)
    logits[2, 3:] = -torch.inf  # fewer tokens than are asked for
    kinds, asking = [KINDS[n] for n in ("chat", "greedy", "top-p", "temperature 1")], [0, 2, 3]
    tokens, found, _ = sample(logits, options_of(kinds), 5, mode, scored=np.array(asking))
    (ids, scores, ranks), logits = (part[asking] for part in found), logits[asking]
    expected = logits.log_softmax(1) if mode == "raw_logprobs" else logits
    assert ids[:, 0].tolist() == tokens[asking].tolist()
    assert all(len(set(row)) == 5 for row in ids[:, 1:].tolist())
    torch.testing.assert_close(scores, expected.gather(1, ids.long()))
    torch.testing.assert_close(scores[:, 1:], expected.topk(5).values)
    assert ranks.tolist() == (logits >= logits.gather(1, ids[:, :1].long())).sum(1).tolist()


def test_processed_logprobs_are_those_that_the_token_was_drawn_from(backend):
    logits, options = tied(len(ALL)), options_of(ALL)
    _, (ids, scores, _), objections = sample(logits, options, 3, "processed_logprobs")
    expected = reference.probabilities(logits, options).log().float()
    expected[-1] = logits[-1].log_softmax(0)
    torch.testing.assert_close(scores, expected.gather(1, ids.long()))
    torch.testing.assert_close(scores[:, 1:], expected.topk(3).values)
    assert objections() == []


def test_the_release_gets_a_seeded_row_with_exactly_the_tokens_that_its_filters_keep(backend):
    logits, options, given = tied(len(ALL)), options_of(ALL), []
    seeded = np.arange(1, len(ALL) - 1)

    def release(filtered, numbers):
        given.extend((filtered.cpu(), numbers.tolist()))
        return numbers + 1000

    tokens, _ = rows.sample(rows_for(logits, options, seeded), release, None, "")
    expected = reference.probabilities(logits, options)[seeded]
    assert (given[0] > -torch.inf).equal(expected > 0)
    torch.testing.assert_close(given[0].softmax(1), expected.float())
    assert tokens[1:-1].tolist() == [1000 + row for row in given[1]] == list(1000 + seeded)


@pytest.mark.parametrize("wrong", ["the worst", "the best", "the next"])
@pytest.mark.parametrize("name", KINDS)
def test_the_audit_reports_a_wrong_draw_in_every_kind_of_row(backend, name, wrong, mocker):
    logits = (
        -0.7 * torch.rand(3, VOCAB, generator=torch.Generator().manual_seed(0)).argsort(1).log1p()
    )
    kind = KernelRows if backend == "triton" else TorchRows
    draw = kind.draw
    faults = {
        "the worst": lambda tokens: logits.argmin(1),
        "the best": lambda tokens: logits.argmax(1) + (name == "greedy"),
        "the next": lambda tokens: (tokens + 1) % VOCAB,
    }
    mocker.patch.object(kind, "draw", lambda *a: faults[wrong](draw(*a)).to(DEVICE))
    assert sample(logits, options_of([KINDS[name]] * 3), uniforms=[0.35, 0.7, 0.95])[2]()


def test_the_audit_reports_a_wrong_logprob_and_a_wrongly_filtered_seeded_row(backend, mocker):
    kind = KernelRows if backend == "triton" else TorchRows
    score, options = kind.score, options_of([KINDS["chat"]] * 2)
    mocker.patch.object(kind, "score", lambda *a: [part + 1 for part in score(*a)])
    assert sample(tied(2), options, 0)[2]() == [0, 1]
    objections = sample(tied(2), options, seeded=np.array([1]))[2]
    assert objections() == []
    options.top_p[1] = 1  # as if the row had been filtered with another's
    assert objections() == [1]


def test_a_logprob_of_minus_infinity_is_right_only_for_a_banned_token():
    row = torch.tensor([0.0, -torch.inf])
    assert reference.logprob_is_right([row], 1, -torch.inf, 2, "raw_logprobs")
    assert not reference.logprob_is_right([row], 0, -torch.inf, 1, "raw_logprobs")


@KERNELS_ONLY
@pytest.mark.parametrize("garbage", [-3e9, -1, 5000, 3e9, float("nan")])
def test_a_wrong_table_cannot_lead_a_kernel_outside_its_tensors(backend, garbage):
    for column in range(16):
        drawn = rows_for(tied(2), options_of([KINDS["top-k"], KINDS["top-p"]]))
        drawn.table[1, column] = garbage
        tokens = drawn.draw(None, "raw_logprobs")
        assert all(token in range(VOCAB) for token in tokens.tolist())
    _, scores, _ = drawn.score(tokens.fill_(2**31 - 1), 1, "raw_logits")
    assert scores[:, 0].equal(drawn.logits[:, -1])


@KERNELS_ONLY
def test_a_launch_that_fails_in_a_step_does_not_move_one_rank_to_torch(backend, mocker):
    runtime.configure(runtime.profile, strict_mode=False)
    mocker.patch.object(Launcher, "_form_of", side_effect=RuntimeError("no"))
    with pytest.raises(KernelError):
        sample(tied(1), options_of([KINDS["chat"]]))
    assert rows.uses_kernels(VOCAB)


@KERNELS_ONLY
@pytest.mark.parametrize("runner", ["v1", "v2"])
def test_the_warm_up_launches_every_kernel_and_draws_no_random_number(backend, runner, mocker):
    launched, before = mocker.spy(Launcher, "__call__"), torch.get_rng_state()
    warm_up.launch_everything.__wrapped__(runner, VOCAB, torch.float16, DEVICE)
    names = {call.args[0]._kernel.fn.__name__ for call in launched.call_args_list}
    own = {"describe_v1", "widen"} if runner == "v1" else {"describe_v2"}
    assert names == {"scan", "draw", "keep", "score", "accept", *own}
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("chip", ["910b", "310p"])
def test_torch_stays_on_the_ai_core_and_its_warm_up_calls_every_operator(chip, mocker):
    mocker.patch.multiple(runtime, profile=PROFILES[chip], passed_over={"step"})
    mocker.patch.multiple(empty_rows, _waiting=[])
    logits, options = tied(22 * len(ALL), 12_803).half(), options_of(ALL * 22, 12_803)
    with Record(chip) as warming:
        warm_up.call_everything.__wrapped__(12_803, torch.float16, DEVICE)
    for mode in ("raw_logprobs", "processed_logprobs"):
        with Record(chip) as step:
            drawn = rows_for(logits, options, np.array([0, 5]), np.arange(200))
            rows.sample(drawn, best_of, 20, mode)
        assert (step.off_the_core(), step.waits) == (set(), [])
        assert {call.operator for call in step.calls} <= {call.operator for call in warming.calls}


@KERNELS_ONLY
@pytest.mark.parametrize("ranks", [1, 2])
def test_kernels_that_do_not_compile_move_a_lone_rank_to_torch_and_stop_several(
    backend, ranks, mocker
):
    runtime.configure(runtime.profile, strict_mode=False)
    mocker.patch.multiple(
        torch.distributed, is_initialized=lambda: True, get_world_size=lambda: ranks
    )
    mocker.patch.object(warm_up, "_dtypes_of_the_head", return_value={torch.float16})
    mocker.patch.object(warm_up, "launch_everything", side_effect=KernelError("no"))
    in_torch = mocker.patch.object(warm_up, "call_everything")
    with pytest.raises(PatchError, match="one rank cannot") if ranks > 1 else nullcontext():
        warm_up.run("v1", VOCAB, torch.device("meta"))
    assert (rows.uses_kernels(VOCAB), in_torch.called) == (ranks > 1, ranks == 1)
