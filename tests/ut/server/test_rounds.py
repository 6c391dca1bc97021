"""What an engine does with its ranks' news. Rank 0 is this process, and rank 1 is made up."""

import importlib
import json
import queue
import sys
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from tests.support.world import patch, target

STEP, TENSOR_PARALLEL = (0, 9, 5), 2


class Engine:
    def __init__(self, world, monkeypatch):
        speed = patch(target("halve"), id="faster", effect="speed")
        world.declare(patch(effect="output"), speed)
        self.scores = world.scores()
        self.scores.scale(1), self.scores.halve(1)
        self.hooks, self.rounds, self.rank = (
            importlib.import_module(f"ascend_patches.server.{name}")
            for name in ("engine", "rounds", "rank")
        )
        self.error = self.rank.PatchError
        self.own_digests, self.other, self.calls = (
            {},
            self.rank.News({"rank": 1, "refused": {}}, [], {}),
            [],
        )
        draws = SimpleNamespace(digests=self.own_digests.copy, forget=self.own_digests.clear)
        monkeypatch.setitem(sys.modules, self.rank._DRAWS, draws)
        self.input_queue, self.batch_queue = queue.Queue(), None
        self.model_executor = SimpleNamespace(collective_rpc=self._ask)
        self.scheduler = SimpleNamespace(has_requests=bool, requests={})
        self.round = self.rounds.Rounds(self)

    def _ask(self, ask, non_block):
        self.calls.append("queued" if non_block else "awaited")
        answers = [own := ask(None), self.other if isinstance(own, self.rank.News) else own]
        if isinstance(own, str):  # an order, after which a rank forgets what it found
            self.other = self.other._replace(findings=[], digests={})
        future = Future()
        future.set_result(answers)
        return future if non_block else answers

    def hears(self, *findings, own=(), other=()):
        self.own_digests.update(own)
        found = [self.rank.Finding(*finding, "it is wrong") for finding in findings]
        self.other = self.other._replace(findings=found, digests=dict(other))
        self.hooks.between_steps(self, self.round.run_now)
        self.hooks.handle_request(None, self, *self.input_queue.get())

    def serves(self):
        """Whether the fix does, and whether the speed patch does."""
        return self.scores.scale(4) == 12, self.scores.halve(4) == 12

    def steps_alone(self, ranks, finding):
        self.rank.audit.findings[finding] = self.rank.Finding(*finding, "it is wrong")
        parallel = SimpleNamespace(world_size=ranks, distributed_executor_backend="mp")
        config = SimpleNamespace(parallel_config=parallel)
        return self.rank.before_step(lambda _: self.serves(), SimpleNamespace(vllm_config=config))


@pytest.fixture
def engine(world, monkeypatch):
    return Engine(world, monkeypatch)


def test_a_speed_patch_that_is_wrong_on_one_rank_leaves_the_others_too(world, engine):
    engine.hears(("faster", False))
    assert engine.serves() == (True, False)
    assert world.status("faster").fallback == "it is wrong (rank 1)"
    assert engine.round.reports[0]["patches"][-1]["state"] == "failed"


def test_a_wrong_fix_whose_requests_cannot_be_refused_stops_the_engine(engine):
    with pytest.raises(engine.error, match=r"it is wrong \(rank 1\).*ASCEND_PATCH_MINE=0"):
        engine.hears(("mine", False))


def test_a_refusal_is_in_the_reports_as_soon_as_it_is_made(engine, mocker):
    manager = engine.rank.process.manager()
    mocker.patch.object(manager, "lose", manager.refused.__setitem__)
    engine.hears(("mine", False))
    assert engine.round.reports[0]["refused"] == {"mine": "it is wrong (rank 1)"}


def test_ranks_that_disagree_lose_what_can_go_and_the_next_time_stop(engine):
    engine.hears(own={STEP: 1}, other={STEP: 2})
    assert (engine.serves(), engine.round.reports[0]["disagreements"]) == ((True, False), 1)
    engine.hears(own={STEP: 3}, other={STEP: 3})
    with pytest.raises(engine.error, match="ranks 0 and 1 drew different tokens again"):
        engine.hears(own={STEP: 1}, other={STEP: 2})


def test_a_disagreement_that_an_audit_explains_is_not_held_against_the_engine(engine):
    engine.hears(("faster", False), own={STEP: 1}, other={STEP: 2})
    engine.hears(own={STEP: 1}, other={STEP: 2})
    assert (engine.serves()[0], engine.round.reports[0]["disagreements"]) == (True, 2)


@pytest.mark.parametrize("other", [{STEP: 1}, {}, {(2, 9, 5): 2}, {(0, 8, 5): 2}, {(0, 9, 6): 2}])
def test_only_the_same_step_of_one_group_is_compared(engine, other):
    engine.hears(own={STEP: 1}, other=other)
    assert (engine.serves(), engine.calls) == ((True, True), ["awaited"])


def test_an_executor_that_cannot_order_its_ranks_stops(engine):
    engine.model_executor.forward_dag, engine.batch_queue = "compiled", ["a step"]
    with pytest.raises(engine.error, match="cannot change all ranks at the same step"):
        engine.hears(("faster", False))


def test_a_scrape_reaches_no_rank_and_an_idle_engine_asks_none(engine, mocker):
    thread = mocker.patch("threading.Thread")
    engine.rounds.start(repr, engine)
    engine.hooks.handle_request(None, engine, *engine.input_queue.get())
    assert len(json.loads(engine.ascend_patches_reports())) == TENSOR_PARALLEL
    assert engine.calls == ["awaited"]

    def three_periods():
        mocker.patch("time.sleep", side_effect=[None] * 3)
        with pytest.raises(StopIteration):
            thread.call_args.kwargs["target"]()

    engine.input_queue.put_nowait = lambda item: engine.hooks.handle_request(None, engine, *item)
    three_periods()
    assert engine.calls == ["awaited"]
    engine.hooks.handle_request(lambda *request: None, engine, "add", None)
    three_periods()
    assert engine.calls == ["awaited", "queued"]


def test_an_only_rank_acts_before_its_next_step(engine):
    assert engine.steps_alone(1, ("faster", False)) == (True, False)
    with pytest.raises(SystemExit, match="mine: it is wrong, and no engine can take it out"):
        engine.steps_alone(1, ("mine", False))


def test_one_of_several_ranks_waits_for_its_engines_order_or_with_no_engine_stops(engine):
    with pytest.raises(SystemExit, match="faster: it is wrong, and no engine can"):
        engine.steps_alone(TENSOR_PARALLEL, ("faster", False))
    engine.rank.news()
    assert engine.steps_alone(TENSOR_PARALLEL, ("faster", False)) == (True, True)


def test_a_rank_that_runs_unpatched_stops_the_start(engine):
    engine.round.run_first()
    engine.other = None
    with pytest.raises(engine.error, match="rank 1 runs unpatched"):
        engine.round.run_first()


def test_a_rank_whose_only_patch_is_lost_still_says_so(engine):
    manager = engine.rank.process.manager()
    for name in ("mine", "faster"):
        manager.end(name, "failed", "it is wrong")
    manager.refused["mine"] = "it is wrong"
    assert engine.hooks.ask_ranks(engine, "lost_fixes")[0] == {"mine": "it is wrong"}


def test_an_engine_that_survives_its_stop_does_not_leave_the_rounds_waiting(engine):
    engine.other = None
    outcome = engine.hooks.between_steps(engine, engine.round.run_first)
    with pytest.raises(engine.error):
        engine.hooks.handle_request(None, engine, *engine.input_queue.get())
    assert isinstance(outcome.exception(timeout=0), engine.error)


def test_an_answer_is_not_waited_for_while_steps_are_under_way(engine):
    engine.batch_queue = ["a step"]
    assert engine.round._read(Future()) is False
