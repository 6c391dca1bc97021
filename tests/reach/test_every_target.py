"""Runs after the environments of the releases, each of which lists the targets that it called."""

import os
from pathlib import Path

from ascend_patches.core.registry import loader
from tests.support.reach import name_of


def test_every_target_is_reached_in_some_ci_environment():
    lists = [Path(name) for name in os.environ["REACHED_LISTS"].split()]
    assert [path for path in lists if not path.exists()] == [], "run those environments first"
    reached = {line for path in lists for line in path.read_text().splitlines()}
    patches = (*loader.load(), *loader.services())
    declared = {name_of(patch.id, target) for patch in patches for target in patch.targets}
    assert sorted(declared - reached) == []
