"""`status` beside a plugin that subclasses what we patch."""

import importlib
import textwrap

import pytest

from tests.support.world import patch, target

BYPASSES = "def score(self, x): return 100"
CALLS_SUPER = "def score(self, x): return 100 + super().score(x)"


def declare(world, code="plus_one", name="Scorer.score", params=("self", "x"), **keys):
    marked = """
        from ascend_patches.patching.overrides import also_on_overrides

        def plus_one(original, *args):
            return original(*args) + 1

        @also_on_overrides
        def doubled(original, self, x):
            return 2 * original(self, x)
    """
    world.write("site_code", marked)
    world.declare(patch(target(name, params, wrap=code, **keys)))


def plugin(world, body, after="", module="site_lib", first=False):
    """Import a subclass, before the patch binds or after."""
    source = f"from vllm import scores\nclass Theirs(scores.Scorer):\n    {body}\n"
    world.write(module, source + textwrap.dedent(after))
    if not first:
        world.scores()
    theirs = importlib.import_module(module).Theirs
    world.scores()
    return theirs


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("role", ["step", "bookkeeping", "traced"])
def test_a_bypassed_patch_is_reported_once_the_subclass_is_in_use(world, role, first):
    declare(world, role=role)
    theirs = plugin(world, BYPASSES, first=first)
    assert world.scores().Scorer().score(1) == 2
    assert world.status().state == "applied"
    assert [theirs().score(1), theirs().score(1)] == [100, 100]
    assert world.status().state == "failed"
    assert "site_lib:Theirs overrides Scorer.score" in world.status().reason
    (warning,) = world.logged()
    assert "mine cannot serve: site_lib:Theirs" in warning
    assert world.cli("status")[0] == 1


@pytest.mark.parametrize("role", ["step", "traced"])
def test_a_subclass_that_calls_super_raises_no_alarm(world, role):
    declare(world, role=role)
    assert plugin(world, CALLS_SUPER)().score(1) == 102
    assert (world.status().state, world.logged()) == ("applied", [])


def test_a_subclass_that_calls_super_only_sometimes_is_reported(world):
    declare(world)
    theirs = plugin(world, "def score(self, x): return x and super().score(x)")()
    assert (theirs.score(1), world.status().state) == (2, "applied")
    assert (theirs.score(0), world.status().state) == (0, "failed")


def test_a_static_method_is_followed_too(world):
    declare(world, name="Scorer.static", params=["x"])
    assert plugin(world, "static = staticmethod(lambda x: 100)").static(1) == 100
    assert world.status().state == "failed"


def test_the_releases_own_subclass_raises_no_alarm(world):
    declare(world)
    assert plugin(world, BYPASSES, module="vllm.own")().score(1) == 100
    world.write("site_lib", f"from vllm.own import Theirs\nclass On(Theirs):\n    {CALLS_SUPER}")
    assert importlib.import_module("site_lib").On().score(1) == 200
    assert world.status().state == "applied"


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(("body", "score"), [(BYPASSES, 100), (CALLS_SUPER, 101)])
def test_a_marked_wrapper_runs_once_around_any_override(world, body, score, first):
    declare(world, "doubled")
    deeper = "class Theirs(Theirs):\n    def score(self, x): return super().score(x)"
    theirs = plugin(world, body, deeper, first=first)
    assert theirs().score(1) == 2 * score
    assert (world.status().state, world.status().calls, world.logged()) == ("applied", 1, [])
    assert world.scores().Scorer().score(1) == 2

    manager = importlib.import_module("ascend_patches.patching.process").manager()
    manager.suspend("mine", "disabled", "")
    assert theirs().score(1) == score
    manager.resume("mine")
    assert theirs().score(1) == 2 * score
    manager.revert()
    assert not hasattr(theirs.score, "__wrapped__")


def test_an_override_with_other_parameters_is_reported_and_not_wrapped(world):
    declare(world, "doubled")
    assert plugin(world, "def score(self, x, y): return 100")().score(1, 2) == 100
    assert world.status().state == "failed"


def test_a_mixin_is_wrapped_only_in_our_class(world):
    declare(world, "doubled")
    mixed = f"class Mixin:\n    {BYPASSES}\nclass Theirs(Mixin, scores.Scorer): pass"
    theirs = plugin(world, "pass", mixed)
    assert (theirs().score(1), theirs.__bases__[0]().score(1)) == (200, 100)


def test_a_method_that_is_assigned_later_is_found(world):
    declare(world)
    theirs = plugin(world, "pass", "Theirs.score = lambda self, x: 100")
    assert world.status().state == "applied"
    theirs().score(1)
    assert world.status().state == "failed"


@pytest.mark.parametrize("first", [True, False])
def test_a_subclass_under_the_class_name_inherits_the_patch(world, first):
    declare(world)
    assert plugin(world, "pass", "scores.Scorer = Theirs", first=first)().score(1) == 2
    assert world.status().state == "applied"


@pytest.mark.parametrize("first", [True, False])
def test_another_class_under_that_name_is_named(world, first):
    declare(world)
    plugin(world, "pass", "class Other: pass\nscores.Scorer = Other", first=first)
    assert world.status().state == "failed"
    assert "site_lib:Other has taken the place of vllm.scores:Scorer" in world.status().reason


@pytest.mark.parametrize(("is_rust", "state"), [(True, "failed"), (False, "pending")])
def test_a_patch_of_the_python_front_end_is_lost_to_the_rust_one(world, is_rust, state):
    world.write("vllm.envs", f"VLLM_USE_RUST_FRONTEND = {is_rust}")
    world.write("vllm.entrypoints.api", "def scale(x): pass")
    world.declare(patch(target(module="vllm.entrypoints.api")), patch(id="in_the_worker"))
    importlib.import_module("vllm.envs")
    world.scores()
    assert (world.status().state, world.status("in_the_worker").state) == (state, "applied")
    assert ("metrics" in world.status().reason) == is_rust
