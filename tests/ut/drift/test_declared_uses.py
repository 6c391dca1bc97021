"""Each patch declares, under `uses`, the upstream names that its code reads."""

from dataclasses import replace

import pytest

from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Symbol
from tests.support.upstream_reads import reads_of, undeclared

PATCHES = {patch.id: patch for patch in (*loader.load(), *loader.services())}
HELPERS = """\
from typing import Any

class Ours:
    def __init__(self, batch: Any) -> None:
        self.batch = batch

def ours() -> Ours: ...
def theirs(state: Any) -> Any:
    return state.in_helper
"""
HEAD = """\
import dataclasses
from typing import Any
from vllm import envs
from vllm.x import imported as renamed
from pkg.features import helpers
from pkg.features.helpers import Ours, ours

class Keeper:
    def __init__(self, batch: Any) -> None:
        self._batch, self.own = batch, ours()
    def step(self) -> None:
        return self._batch.in_class, self.own.batch

def hook(original: Any, self: Any, logits: Tensor, rows: Ours) -> Any:
    """


@pytest.mark.parametrize("patch_id", PATCHES)
def test_a_patch_declares_every_upstream_name_that_it_reads(patch_id):
    assert undeclared(PATCHES[patch_id]) == {}, "add these to its `uses`: docs/adding-a-patch.md"


def test_a_name_left_out_of_the_registry_is_caught():
    patch = PATCHES["v2_bad_words"]
    rest = tuple(name for name in patch.uses if not name.path.endswith(".prompt_len"))
    ((name, place),) = undeclared(replace(patch, uses=rest)).items()
    assert name == "prompt_len"
    assert place.startswith("ascend_patches/features/")


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("return self.a.b[0].c", "a b c"),
        ("self.a = 1", "a"),
        ("x = self.a; y, z = x, rows; return y.b, z.c", "a b"),
        ("return [row.b for row in self.a.values()]", "a b"),
        ("return original(self).a", "a"),
        ("return getattr(self, 'a', None).b, hasattr(self, 'c')", "a b c"),
        ("return dataclasses.replace(self, a=1).b", "a b"),
        ("return renamed().a, envs.B", "imported a B"),
        ("return helpers.theirs(self).a", "in_helper a"),
        ("return Keeper(self).step()", "in_class"),
        ("return self.a.cpu, self.b.cpu().tolist(), self.c.shape", "a cpu b c"),
        ("return logits.a, rows.b, ours().c, self._ascend_state.d", ""),
        ("return self.a if isinstance(self, Ours) else None", ""),
    ],
)
def test_each_way_of_reading_a_name_is_found(tmp_path, body, names):
    folder = tmp_path / "pkg/features"
    folder.mkdir(parents=True)
    (folder / "helpers.py").write_text(HELPERS)
    (folder / "v1.py").write_text(HEAD + body)
    assert set(reads_of(Symbol("pkg.features.v1", "hook"), tmp_path)) == set(names.split())


def test_what_its_audit_reads_counts_too(tmp_path):
    folder = tmp_path / "pkg/features"
    folder.mkdir(parents=True)
    (folder / "v1.py").write_text("def hook(original): pass")
    (folder / "check.py").write_text(
        "def f(state): state.a\nCHECKS = {'id': Check({'v1:hook': f})}"
    )
    assert set(reads_of(Symbol("pkg.features.v1", "hook"), tmp_path)) == {"a"}
