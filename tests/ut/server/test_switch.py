"""`disable` and `enable`, from the command to a one-rank engine that is made up for the test."""

import importlib
import os
import queue
import threading
import time
from types import SimpleNamespace

import pytest

from tests.support.world import patch, target


@pytest.fixture
def engine(world):
    def start(*others):
        """`others` answer for further ranks."""
        world.start()
        hooks = importlib.import_module("ascend_patches.server.engine")
        executor = SimpleNamespace(collective_rpc=lambda ask, non_block: [ask(None), *others])
        core = SimpleNamespace(input_queue=queue.Queue(), model_executor=executor, batch_queue=None)

        def between_steps():
            while True:
                hooks.handle_request(None, core, *core.input_queue.get())

        threading.Thread(target=between_steps, daemon=True).start()
        hooks.take_orders(lambda core: None, core)
        while not list(world.folder.glob("ascend_patches-*/*.sock")):
            time.sleep(0.01)
        time.sleep(0.05)  # from bound to listening
        return core

    return start


def test_a_patch_goes_out_of_the_step_and_back_while_its_bookkeeping_stays(world, engine):
    bookkeeping = target("halve", wrap="plus_one", role="bookkeeping")
    world.declare(patch(target(), target("FLAG", value="negate"), bookkeeping))
    scores = world.scores()
    engine()
    for _ in range(2):
        assert world.cli("disable", "mine")[:2] == (
            0,
            f"engine {os.getpid()}: mine is disabled on every rank.\n",
        )
        assert (scores.scale(5), scores.FLAG, scores.halve(4)) == (10, True, 3)
        assert "ascend-patches disable" in world.status().reason
    for _ in range(2):
        assert world.json("enable", "MINE")["engines"][0]["states"] == ["applied"]
        assert (scores.scale(5), scores.FLAG, scores.halve(4)) == (15, False, 3)


def test_a_patch_that_is_disabled_before_its_module_loads_stays_out(world, engine):
    engine()
    world.cli("disable", "mine")
    assert world.scores().scale(5) == 10
    world.cli("enable", "mine")
    assert world.scores().scale(5) == 15


@pytest.mark.parametrize(
    ("keys", "others", "argv", "refusal"),
    [
        (
            {"restart": "It is compiled in."},
            (),
            "disable mine",
            "running server: It is compiled in. Set",
        ),
        ({}, (), "enable mrope", "only a restart can turn mrope on"),
        ({}, (None,), "disable mine", "rank 1 does not answer"),
        ({}, ("it has no patch mine",), "disable mine", "it has no patch mine"),
    ],
)
def test_a_switch_that_some_rank_cannot_make_changes_none(
    world, engine, keys, others, argv, refusal
):
    world.declare(patch(**keys))
    engine(*others)
    code, out, _ = world.cli(*argv.split())
    assert (code, refusal in out, world.scores().scale(5)) == (1, True, 15)


def test_a_rank_that_fails_to_switch_says_why_and_the_command_fails(world, engine, mocker):
    """The ranks that did switch go back."""
    core, rank = engine(), importlib.import_module("ascend_patches.server.rank")
    lost = mocker.patch.object(rank, "switch", wraps=rank.switch)
    lost.side_effect = [mocker.DEFAULT, KeyError("lost"), mocker.DEFAULT, mocker.DEFAULT]
    core.model_executor.collective_rpc = lambda ask, non_block: [ask(None), ask(None)]
    code, out, _ = world.cli("disable", "mine")
    assert (code, "rank 1 failed to switch" in out, world.scores().scale(5)) == (1, True, 15)
    (line,) = world.logged()
    assert "KeyError('lost')" in line


@pytest.mark.parametrize(
    ("stalled_in", "said", "scaled"),
    [
        ("a step", "not changed", 15),
        ("objection", "not changed", 15),
        ("switch", "switches mine before its next step", 10),
    ],
)
def test_what_the_command_says_of_a_stalled_rank_is_what_happens(
    world, engine, mocker, stalled_in, said, scaled
):
    core, goes_on = engine(), threading.Event()
    control, hooks, rank = (
        importlib.import_module(f"ascend_patches.server.{name}")
        for name in ("control", "engine", "rank")
    )
    if stalled_in == "a step":
        hooks.between_steps(core, goes_on.wait)
    else:
        answer = getattr(rank, stalled_in)
        mocker.patch.object(rank, stalled_in, lambda *order: goes_on.wait() and answer(*order))
    mocker.patch.object(control, "_ANSWER_SECONDS", 1)
    code, out, _ = world.cli("disable", "mine")
    goes_on.set()
    hooks.between_steps(core, list).result()
    assert (code, said in out, world.scores().scale(5)) == (1, True, scaled)


def test_another_user_is_refused_by_the_server_itself(world, engine, mocker):
    engine()
    control = importlib.import_module("ascend_patches.server.control")
    (path,) = world.folder.glob("ascend_patches-*/*.sock")
    assert path.stat().st_mode & 0o077 == 0
    mocker.patch("os.getuid", return_value=os.getuid() + 1)
    assert "only its own user" in control.send(path, {"id": "mine", "enable": False})["refusal"]
    assert world.json("disable", "mine") == {"id": "mine", "ok": False, "engines": []}
    assert world.scores().scale(5) == 15


def test_with_no_server_the_command_says_so_and_a_wrong_id_is_bad_input(world):
    code, out, _ = world.cli("disable", "mine")
    assert (code, out[:17]) == (1, "No patched engine")
    code, _, error = world.cli("disable", "mnie")
    assert (code, "Did you mean mine?" in error) == (2, True)
