"""From trials to choices, and what is kept of them on disk."""

import errno
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.version import Version

from ascend_patches.core.facts import Facts
from ascend_patches.core.profiles import PROFILES
from ascend_patches.self_check.store import Store
from ascend_patches.self_check.verdicts import Trial, combined, decide

FACTS = Facts(Version("0.26.0"), PROFILES["910b"], cann=Version("8.5.0"), chip="Ascend910B3")
WRONG = Trial("gives wrong results")
VOID = Trial("could not be tried", is_void=True)


def timed(triton, torch):
    return {"triton": Trial("", triton), "torch": Trial("", torch)}


def test_a_kernel_that_is_wrong_on_one_rank_serves_on_none():
    ranks = [{"p": timed(1, 9)}, {"p": timed(1, 9) | {"triton": WRONG}}]
    (verdict,) = decide(combined(ranks), {}).values()
    assert (verdict.serves, verdict.failure) == ("torch", "the kernel gives wrong results (rank 1)")


def test_the_slowest_rank_sets_the_pace():
    assert decide(combined([{"p": timed(1, 5)}, {"p": timed(9, 5)}]), {})["p"].serves == "torch"


@pytest.mark.parametrize(
    ("other_rank", "as_a_speed_patch", "as_a_fix"),
    [
        ({}, "release", ""),
        ({"p": {"triton": WRONG, "torch": WRONG}}, "release", ""),
        ({"p": {"triton": VOID, "torch": VOID}}, "release", "torch"),
        ({"p": {"triton": WRONG, "torch": VOID}}, "release", "torch"),
        ({"p": {"triton": Trial(), "torch": VOID}}, "triton", "triton"),
    ],
)
def test_only_a_speed_patch_falls_back_to_the_release(other_rank, as_a_speed_patch, as_a_fix):
    trials = combined([{"p": timed(1, 5)}, other_rank])
    assert decide(trials, {})["p"].serves == as_a_speed_patch
    assert decide(trials, {}, ["p"])["p"].serves == as_a_fix


def test_a_rank_that_learnt_nothing_does_not_hide_one_that_found_a_fault():
    trials = combined([{"p": {"torch": VOID}}, {"p": {"torch": WRONG}}])
    assert decide(trials, {}, ["p"])["p"].serves == ""


def test_patches_of_one_operation_share_its_back_end():
    trials = {"a": timed(1, 9), "b": timed(1, 9) | {"triton": WRONG}, "c": timed(1, 9)}
    found = decide(trials, {"a": "shared", "b": "shared", "c": "own"})
    assert [verdict.serves for verdict in found.values()] == ["torch", "torch", "triton"]


def test_the_releases_code_does_not_serve_where_it_is_wrong_however_fast():
    verdict = decide({"p": timed(5, 9) | {"release": replace(WRONG, microseconds=1)}}, {})["p"]
    assert (verdict.serves, verdict.failure) == ("triton", "")


@pytest.fixture
def store_for(tmp_path):
    environ = {"XDG_CACHE_HOME": str(tmp_path)}
    return lambda card=0, **changes: Store(replace(FACTS, **changes), environ, card)


def test_trials_are_kept_by_chip_software_and_card_and_errors_are_not(store_for):
    final = {"p": timed(1.5, 2) | {"release": WRONG}}
    store_for().save("model", final | {"q": {"torch": Trial("ran out", is_final=False)}}, {})
    assert store_for().load("model") == final
    assert store_for().load("another") == store_for(card=1).load("model") == {}
    assert store_for(chip="Ascend910B4").load("model") == {}
    assert store_for(cann=Version("9.0.0")).load("model") == {}


@pytest.mark.parametrize("file", ["v2_step.py", "launch.py", "profiles.py", "patch_registry.yaml"])
def test_a_change_to_any_of_our_code_brings_a_new_check(store_for, mocker, file):
    before, read = store_for().folder, Path.read_bytes
    mocker.patch.object(Path, "read_bytes", lambda path: read(path) + b"#" * (path.name == file))
    assert store_for().folder != before


@pytest.mark.parametrize("damage", ["", "[]", '{"trials": {"p": {"torch": 1}}}', "[" * 100_000])
def test_a_damaged_file_costs_a_new_check(store_for, damage):
    store = store_for()
    store.save("card", {"p": timed(1, 2)}, {})
    next(store.folder.glob("*.json")).write_text(damage)
    assert (store.load("card"), store.last_verdicts()) == ({}, {})


def test_any_changed_letter_costs_a_new_check(store_for):
    store, trials = store_for(), {"p": {"triton": Trial("", 1.5, {"sparse_share": 0.25})}}
    store.save("model", trials, decide(trials, {}))
    (path,) = store.folder.glob("*.json")
    text = path.read_text()
    assert store.load("model") == trials
    for place in (place for place, letter in enumerate(text) if letter.isalnum()):
        path.write_text(text[:place] + ("8" if text[place] == "7" else "7") + text[place + 1 :])
        assert (store.load("model"), store.last_verdicts()) == ({}, {})


def kill(*stores):
    with pytest.raises(KeyboardInterrupt), ExitStack() as trials:  # noqa: PT012
        for store in stores:
            trials.enter_context(store.marked("p.triton"))
        raise KeyboardInterrupt


def test_stops_are_counted_by_start_and_by_card_until_a_trial_returns(store_for):
    with store_for().marked("p.triton"):
        assert store_for().stops("p.triton") == 0
    for starts in (1, 2):
        kill(store_for(), store_for(), store_for(card=1))
        assert store_for().stops("p.triton") == starts
    assert store_for().stops("p.torch") == 0
    with store_for().marked("p.triton"):
        pass
    assert [store_for(card).stops("p.triton") for card in (0, 1)] == [0, 2]
    store_for().forgive("p.triton")
    assert not list(store_for().folder.iterdir())


def test_a_folder_that_cannot_be_made_is_named_as_the_cause(store_for, mocker):
    mocker.patch.object(Path, "mkdir", side_effect=OSError(errno.EROFS, "Read-only file system"))
    store = store_for()
    with store.marked("p.triton"):
        store.save("model", {}, {})
    assert store.write_error.errno == errno.EROFS
