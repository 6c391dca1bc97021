"""From trials to choices, and what is kept of them on disk."""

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


def timed(triton, torch):
    return {"triton": Trial("", triton), "torch": Trial("", torch)}


def test_a_kernel_that_is_wrong_on_one_rank_serves_on_none():
    ranks = [{"p": timed(1, 9)}, {"p": timed(1, 9) | {"triton": WRONG}}]
    (verdict,) = decide(combined(ranks), {}).values()
    assert (verdict.serves, verdict.failure) == ("torch", "the kernel gives wrong results (rank 1)")


def test_the_slowest_rank_sets_the_pace():
    assert decide(combined([{"p": timed(1, 5)}, {"p": timed(9, 5)}]), {})["p"].serves == "torch"


def test_a_patch_that_one_rank_lacks_steps_aside_on_all():
    assert decide(combined([{"p": timed(1, 5)}, {}]), {})["p"].serves == "release"


def test_patches_of_one_operation_share_its_back_end():
    trials = {"a": timed(1, 9), "b": timed(1, 9) | {"triton": WRONG}, "c": timed(1, 9)}
    found = decide(trials, {"a": "shared", "b": "shared", "c": "own"})
    assert [verdict.serves for verdict in found.values()] == ["torch", "torch", "triton"]


def test_the_releases_code_does_not_serve_where_it_is_wrong_however_fast():
    verdict = decide({"p": timed(5, 9) | {"release": replace(WRONG, microseconds=1)}}, {})["p"]
    assert (verdict.serves, verdict.failure) == ("triton", "")


@pytest.fixture
def store_for(tmp_path):
    return lambda **changes: Store(replace(FACTS, **changes), {"XDG_CACHE_HOME": str(tmp_path)})


def test_trials_are_kept_by_chip_software_and_card_and_errors_are_not(store_for):
    final = {"p": timed(1.5, 2) | {"release": WRONG}}
    store_for().save("card 0", final | {"q": {"torch": Trial("ran out", is_final=False)}}, {})
    assert store_for().load("card 0") == final
    assert store_for().load("card 1") == {}
    assert store_for(chip="Ascend910B4").load("card 0") == {}
    assert store_for(cann=Version("9.0.0")).load("card 0") == {}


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


def test_a_trial_under_way_in_another_worker_is_no_hang_but_an_interrupted_one_is(store_for):
    with store_for().marked("p.triton"):
        assert store_for().abandoned_mark("p.triton") is None
    assert store_for().abandoned_mark("p.triton") is None
    with pytest.raises(KeyboardInterrupt), store_for().marked("p.triton"):
        raise KeyboardInterrupt
    assert store_for().abandoned_mark("p.triton")
    assert store_for().abandoned_mark("p.torch") is None
