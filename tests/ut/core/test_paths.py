"""`~` in each setting that is a path."""

import importlib

import pytest


@pytest.fixture
def home(world, monkeypatch):
    monkeypatch.chdir(world.folder)
    (world.folder / "home" / "live").mkdir(parents=True)
    world.set(HOME=world.folder / "home")
    return world.folder / "home"


def test_the_live_folder(world, home):
    world.set(ASCEND_PATCHES_LIVE_DIR="~/live\r")
    lock = importlib.import_module("ascend_patches.patching.live_files").claim()
    assert lock.is_relative_to(home / "live")
    assert not (world.folder / "~").exists()


def test_a_registry_and_a_tuning_file(world, home):
    world.registry.rename(home / "site.yaml")
    (home / "tuning.json").write_text("[")
    world.set(ASCEND_PATCHES_REGISTRY="~/site.yaml", ASCEND_PATCHES_TUNING=" ~/tuning.json")
    assert world.scores().scale(5) == 15
    assert str(home / "tuning.json") in world.logged()[0]
