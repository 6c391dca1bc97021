"""A trainer's loop under `external_launcher`. Each claim of docs/rl.md about it is a test here."""

import shutil
from typing import NamedTuple

import numpy as np
import pytest
from ascend_patches_testbed import tiny_model
from ascend_patches_testbed.tiny_model import text
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

from tests.e2e.deployments.launcher import Trainer, assert_whole_answers, mixes, on
from tests.e2e.engines import release_is
from tests.e2e.operating.conftest import eventually
from tests.e2e.requests import Request

ROLLOUT = {"temperature": 0.7, "max_tokens": 6, "ignore_eos": True, "logprobs": 0}
HOT = ROLLOUT | {"temperature": 2}
# The engine computes in float16, and the trainer in float32.
TOLERANCE = 0.03
# vllm-ascend does not wake an engine whose weights are in the chip's own layout.
SLEEP = {"enable_sleep_mode": True, "additional_config": {"weight_nz_mode": 0}}


class Engine(NamedTuple):
    runner: str
    ranks: int = 1
    mode: str = "raw_logprobs"
    drafts: bool = False


ENGINES = [
    on("==0.26.*", Engine("v2"), in_ci=True),
    on("==0.23.*", Engine("v1", ranks=2)),
    on("==0.23.*", Engine("v1", mode="processed_logprobs", drafts=True)),
    on("==0.35.*", Engine("v2", ranks=2, mode="processed_logprobs", drafts=True)),
]


@pytest.fixture(scope="module", params=ENGINES, ids=lambda each: "-".join(map(str, each)))
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def trainer(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rl")
    arguments = {"tensor_parallel_size": engine.ranks, "logprobs_mode": engine.mode}
    if engine.drafts:
        tiny_model.write_drafter(folder / "eagle")
        drafts = {"method": "eagle", "model": "eagle", "num_speculative_tokens": 2}
        arguments |= {"speculative_config": drafts, "disable_log_stats": False}
    settings = {"ASCEND_PATCHES_AUDIT": "0.25"}
    with Trainer(folder, engine.runner, settings, **SLEEP, **arguments).running() as running:
        yield running


@pytest.fixture
def trained(trainer):
    """A folder of other weights, in which attention counts too."""
    folder, rng = trainer.folder / "trained", np.random.default_rng(0)
    shutil.copytree(trainer.folder / "tiny", folder, dirs_exist_ok=True)
    weights = load_file(folder / "model.safetensors")
    for values in weights.values():
        values += rng.normal(0, 0.1, values.shape)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    yield "trained"
    update(trainer, "tiny")


def update(trainer, weights):
    trainer.each("call", "sleep", level=2)
    trainer.each("call", "wake_up", tags=["weights"])
    trainer.each("load_weights", weights)
    trainer.each("call", "wake_up", tags=["kv_cache"])


def ids(answers):
    return [tuple(answer["ids"]) for answer in answers]


def chosen(rows, tokens):
    return [row[token] for row, token in zip(rows, tokens, strict=True)]


def assert_right(trainer, engine, start):
    """The reference of whole answers knows only raw logprobs."""
    requests = mixes(6, start)
    for request in requests if engine.mode != "raw_logprobs" else ():
        request.options.pop("logprobs", None)
    assert_whole_answers(trainer, requests)
    # A row without penalties or bad words reads their tables too, when another row has some.
    plain = (text(8), {"temperature": 0, "max_tokens": 3})
    steered = (text(8), plain[1] | {"bad_words": [text(9)], "frequency_penalty": 0.1})
    *plains, other = (answer["ids"] for (answer,) in trainer.generate(*[plain] * 7, steered))
    assert (plains, other) == ([[9, 10, 11]] * 7, [10, 11, 8])


def test_answers_are_right_after_a_first_sleep_at_level_2(trainer, engine):
    """It comes first: a trainer puts its engine to sleep before the first rollout."""
    update(trainer, "tiny")
    assert_right(trainer, engine, 0)


def test_answers_are_right_after_sleep_at_level_1(trainer, engine):
    trainer.each("call", "sleep", level=1)
    trainer.each("call", "wake_up")
    assert_right(trainer, engine, 6)


@pytest.mark.parametrize(("level", "kept"), [(1, {"weights"}), (2, set())])
def test_sleep_discards_by_tag_and_level_but_never_a_table_of_ours(trainer, level, kept):
    if release_is(">=0.35"):  # it saves all but the parameters, and runs no patch in the KV pool
        always = {"theirs in weights", "ours in weights"}
    else:
        always = {"ours in weights", "ours in kv_cache"}
    kept = kept | always | {f"theirs in {tag}" for tag in kept} | {"outside"}
    assert trainer.each("intact_after_sleep", level)[0] == kept
    trainer.each("load_weights", "tiny")


def test_logprobs_match_the_trainers_for_its_new_weights(trainer, engine, trained):
    update(trainer, trained)
    prompts = [text(8, 500, 3), text(700, 21), text(1, 2, 3, 4, 5)]
    options = ROLLOUT | {"prompt_logprobs": 0, "n": 2}
    answers = sum(trainer.generate(*[(prompt, options) for prompt in prompts]), [])  # noqa: RUF017
    sequences = [answer["prompt"] + answer["ids"] for answer in answers]
    all_logits = trainer.each("trainers_logits", trained, sequences)[0]
    temperature = ROLLOUT["temperature"] if engine.mode == "processed_logprobs" else 1
    for answer, logits in zip(answers, all_logits, strict=True):
        prompt, said = answer["prompt"][1:], answer["ids"]
        want = chosen(log_softmax(logits[len(prompt) : -1] / temperature, -1), said)
        assert chosen(answer["logprobs"], said) == pytest.approx(want, abs=TOLERANCE)
        # The prompt's have no temperature in either mode.
        want = chosen(log_softmax(logits[: len(prompt)], -1), prompt)
        assert chosen(answer["prompt_logprobs"][1:], prompt) == pytest.approx(want, abs=TOLERANCE)
    assert np.abs(all_logits[0][0] - tiny_model.logits_after(8)).max() > 10 * TOLERANCE


def test_top_k_changes_only_processed_logprobs(trainer, engine):
    ((answer,),) = trainer.generate((text(8), ROLLOUT | {"top_k": 2}))
    rows = [tiny_model.logits_after(token) for token in (8, *answer["ids"][:-1])]
    if engine.mode == "processed_logprobs":
        rows = [np.where(x < np.sort(x)[-2], -np.inf, x) / ROLLOUT["temperature"] for x in rows]
    want = chosen(log_softmax(rows, -1), answer["ids"])
    assert chosen(answer["logprobs"], answer["ids"]) == pytest.approx(want, abs=TOLERANCE)


def test_logprobs_are_taken_after_a_grammars_mask(trainer):
    grammar = {"structured_outputs": {"regex": "w500(w009|w010)"}, "ignore_eos": False}
    ((answer,),) = trainer.generate((text(8), ROLLOUT | grammar | {"temperature": 1}))
    forced, free = chosen(answer["logprobs"], answer["ids"])[:2]
    among_two = log_softmax(tiny_model.logits_after(500)[[9, 10]])[answer["ids"][1] - 9]
    assert (forced, free) == pytest.approx((0, among_two), abs=TOLERANCE)


def test_a_seed_with_n_gives_the_answers_of_the_next_n_seeds(trainer):
    (group,) = trainer.generate((text(8), HOT | {"seed": 5, "n": 3}))
    crowd = [(text(8), HOT), *[(text(8), HOT | {"seed": seed}) for seed in (7, 6, 5)]]
    singles = [answer for (answer,) in trainer.generate(*crowd)[:0:-1]]
    assert ids(group) == ids(singles)
    assert len(set(ids(group))) == 3


def test_a_seeded_request_repeats_after_sleep(trainer, engine):
    request = (text(8), ROLLOUT | {"seed": 1, "n": 2, "max_tokens": 8})
    (before,) = trainer.generate(request)
    trainer.each("call", "sleep", level=1)
    trainer.each("call", "wake_up")
    accepted = engine.drafts and trainer.each("accepted_drafts")[0]
    assert ids(*trainer.generate(request)) == ids(before)
    assert not engine.drafts or trainer.each("accepted_drafts")[0] > accepted


@pytest.mark.parametrize("options", [HOT, HOT | {"top_k": 20}], ids=["wide", "top_k"])
def test_the_trainers_seed_decides_the_draws_of_unseeded_requests(trainer, engine, options):
    def draws(**seeds):
        trainer.each("reseed", **{"torch_seed": 0, "numpy_seed": 0, **seeds})
        return ids(*trainer.generate((text(8), options | {"n": 2})))

    first = draws()
    assert draws() == first
    assert draws(torch_seed=1, numpy_seed=1) != first
    # vLLM's V2 runner takes each request's seed from NumPy.
    assert engine.runner == "v2" or draws(torch_seed=1) != first


def test_status_shows_each_rank_audited_and_disable_says_that_it_reaches_none(trainer, engine):
    operator, patch = trainer.operator, f"{engine.runner}_penalties"
    trainer.generate((text(8), ROLLOUT | {"frequency_penalty": 0.3, "max_tokens": 24}))

    def audited():
        return len(ranks := operator.ranks(patch)) == engine.ranks and all(
            rank["audited"] for rank in ranks
        )

    assert eventually(audited)
    code, report = operator.command("status", "--live")
    assert (code, [each["rank"] for each in report["workers"]]) == (0, [*range(engine.ranks)])
    code, order = operator.command("disable", patch)
    assert code == 1
    assert {x["pid"] for x in order["engines"]} == {x["pid"] for x in report["workers"]}
    assert all(f"ASCEND_PATCH_{patch.upper()}=0" in x["refusal"] for x in order["engines"])
    assert {rank["state"] for rank in operator.ranks(patch)} == {"applied"}


@pytest.mark.matrix
@pytest.mark.vllm("==0.26.*")
def test_nothing_that_the_steps_warm_up_has_made_is_lost_in_sleep(tmp_path):
    with Trainer(tmp_path, "v2", warm_up=True, **SLEEP).running() as trainer:
        assert "ascend_patches.features.step" in str(trainer.each("launched"))
        update(trainer, "tiny")
        greedy = ROLLOUT | {"temperature": 0, "logprobs": 1}
        assert_whole_answers(trainer, [Request(text(8), greedy), *mixes(3)])


@pytest.mark.matrix
@pytest.mark.vllm("==0.26.*")
def test_without_our_hook_sleep_discards_our_tables(tmp_path):
    with Trainer(tmp_path, "v2", {"ASCEND_PATCH_SLEEP_TABLES": "0"}, **SLEEP).running() as trainer:
        assert trainer.each("intact_after_sleep", 2) == [{"outside"}]
