"""Applying, counting and undoing patches."""

import functools
import importlib
import inspect
import logging
import re
import subprocess
import sys

import pytest

from tests.support.world import patch, target

LATER = target(module="vllm.later")


def test_importing_us_imports_neither_torch_nor_vllm(world):
    world.install("torch", "2.10.0")
    world.install("torch_npu", "2.10.0")
    script = "import sys, ascend_patches; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", script], env=world.child_env(), text=True
    )
    assert "ascend_patches" in loaded.split()
    assert not {"torch", "torch_npu", "triton", "vllm"} & set(loaded.split())


@pytest.mark.parametrize("first", ["ascend_patches", "vllm", "vllm.scores"])
def test_a_call_reaches_the_patch_in_any_import_order(world, first):
    importlib.import_module(first)
    assert world.scores().scale(5) == 15
    assert world.status().state == "applied"
    assert world.logged() == []


def test_a_patch_is_pending_until_its_module_loads(world):
    assert world.status().state == "pending"
    assert "vllm.scores" in world.status().reason
    assert "vllm" not in sys.modules


def test_starting_twice_wraps_once(world):
    world.declare(patch(target(wrap="plus_one")))
    scores = world.scores()
    world.start()
    world.start()
    assert scores.scale(5) == 11


def test_a_half_imported_module_is_patched_once_it_is_whole(world):
    world.write("vllm.later", "import ascend_patches\nascend_patches.status()\nscale = lambda x: x")
    world.declare(patch(LATER))
    later = importlib.import_module("vllm.later")
    world.start()
    assert later.scale(5) == 15
    assert world.logged() == []


def test_a_module_that_vllm_itself_imports_is_patched(world):
    world.write("vllm.__init__", "from vllm.scores import scale")
    world.scores()
    assert sys.modules["vllm"].scale(5) == 15


@pytest.mark.parametrize("early", [True, False])
def test_copies_of_a_name_are_patched_and_put_back(world, early):
    world.write("vllm.user", "from vllm.scores import scale, scale as alias")
    if not early:
        world.scores()
    user = importlib.import_module("vllm.user")
    scores = world.scores()
    assert (user.scale(5), user.alias(5)) == (15, 15)
    sys.modules["ascend_patches"].revert()
    assert user.scale is user.alias is scores.scale
    assert user.scale(5) == 10


@pytest.mark.parametrize(
    ("name", "params"), [("score", ["self", "x"]), ("static", ["x"]), ("of_class", ["cls", "x"])]
)
def test_every_kind_of_method_is_patched_and_put_back(world, name, params):
    world.declare(patch(target(f"Scorer.{name}", params, wrap="plus_one")))
    scorer = importlib.import_module("vllm.scores").Scorer
    original = vars(scorer)[name]
    assert world.status().state == "applied"
    assert getattr(scorer(), name)(5) == 6
    sys.modules["ascend_patches"].revert()
    assert vars(scorer)[name] is original


def test_a_patched_function_is_still_a_plain_one_with_its_signature(world):
    scale = world.scores().scale
    assert type(scale) is type(lambda: None)
    assert (scale.__name__, str(inspect.signature(scale)), scale(1)) == ("scale", "(x)", 3)


def test_a_value_is_changed_in_its_own_module_only(world):
    world.write("vllm.other", "FLAG = True")
    world.declare(patch(target("FLAG", value="negate")))
    other, scores = importlib.import_module("vllm.other"), world.scores()
    assert (scores.FLAG, other.FLAG) == (False, True)
    sys.modules["ascend_patches"].revert()
    assert scores.FLAG is True


def test_revert_leaves_alone_a_function_that_a_patch_borrowed(world):
    world.declare(patch(target(value="use_halve")))
    scores = world.scores()
    assert scores.scale(8) == 4
    sys.modules["ascend_patches"].revert()
    assert (scores.scale(8), scores.halve(8)) == (16, 4)


@pytest.mark.parametrize(
    ("broken", "cause", "cure"),
    [
        (target("halve", ["x", "y"]), "takes (x), but the patch was written for (x, y)", "drift"),
        (target("gone"), "vllm.scores:gone does not exist", "drift"),
        (target("Gone.score"), "vllm.scores:Gone.score does not exist", "drift"),
        (target(module="vllm.moved.away"), "vllm.moved.away does not exist", "drift"),
        (target("FLAG"), "is no longer a function", "drift"),
        (target("Scorer", []), "is a class", "one of its methods"),
        (target("halve", replace="absent"), "site_code:absent does not load", "Install it"),
        (target("halve", replace="__name__"), "is not a function", "Correct the registry"),
        (target("halve", wrap="forgetful"), "called with (original, x)", "those parameters"),
        (target("halve", replace="too_greedy"), "takes (original, x, y)", "those parameters"),
        (target("FLAG", value="triple"), "TypeError", "drift"),
    ],
)
def test_one_bad_target_leaves_the_whole_patch_out_with_one_warning(world, broken, cause, cure):
    world.declare(patch(target(), broken))
    scores = importlib.import_module("vllm.scores")
    original = scores.scale
    world.start()
    assert scores.scale is original
    assert world.status().state == "failed"
    (warning,) = world.logged()
    assert cause in warning
    assert cure in warning
    assert "ASCEND_PATCH_MINE=0" in warning


def test_a_failed_patch_does_not_take_another_with_it(world):
    world.declare(patch(target(wrap="plus_one"), target("gone")), patch(id="other"))
    assert world.scores().scale(5) == 15


def test_a_patch_to_a_package_that_is_not_installed_is_skipped(world):
    world.declare(patch(target(module="site_lib.scores")))
    assert (world.status().state, world.status().reason) == ("skipped", "site_lib is not installed")


def test_a_module_in_a_folder_without_an_init_file_is_found(world):
    world.write("vllm.plain.deeper.later", "def scale(x): return x")
    world.declare(patch(target(module="vllm.plain.deeper.later")))
    world.start()
    assert importlib.import_module("vllm.plain.deeper.later").scale(5) == 15


def test_an_open_parameter_list_admits_more_parameters(world):
    world.declare(patch(target("Scorer.score", ["self", "..."], wrap="plus_one")))
    assert world.scores().Scorer().score(x=1) == 2


def test_nothing_is_rebound_until_every_required_module_has_loaded(world):
    world.write("vllm.later", "def scale(x): return x")
    world.declare(patch(target(), LATER))
    scores = world.scores()
    assert (scores.scale(5), world.status().state) == (10, "pending")
    assert (importlib.import_module("vllm.later").scale(5), scores.scale(5)) == (15, 15)


@pytest.mark.parametrize(("params", "result"), [("x", 15), ("x, new", 10)])
def test_an_optional_target_joins_later_or_undoes_the_patch(world, params, result):
    world.write("vllm.later", f"def scale({params}): return 2 * x")
    world.declare(patch(target(), {**LATER, "optional": True}))
    scores = world.scores()
    assert scores.scale(5) == 15
    later = importlib.import_module("vllm.later")
    assert scores.scale(5) == later.scale(*[5] * len(params.split())) == result


def test_strict_mode_stops_the_start_from_the_entry_function_not_from_our_import(world):
    world.set(ASCEND_PATCHES_STRICT="1")
    world.declare(patch(target(params=["y"])))
    importlib.import_module("vllm.scores")
    import ascend_patches
    from ascend_patches.patching.process import register

    with pytest.raises(ascend_patches.PatchError, match=r"STRICT.*mine.*takes \(x\)") as raised:
        register()
    assert str(raised.value).count("takes (x)") == 1


def test_strict_mode_stops_a_later_import(world):
    world.set(ASCEND_PATCHES_STRICT="1")
    world.declare(patch(target(params=["y"])))
    world.start()
    with pytest.raises(RuntimeError, match=r"STRICT.*mine.*takes \(x\)"):
        world.scores()


def test_strict_mode_stops_for_a_module_that_has_moved(world):
    world.set(ASCEND_PATCHES_STRICT="1")
    world.declare(patch(LATER))
    with pytest.raises(RuntimeError, match=r"vllm\.later does not exist"):
        world.start()


def test_strict_mode_blames_only_the_patch_that_is_at_fault(world):
    world.set(ASCEND_PATCHES_STRICT="1")
    world.write("vllm.later", "def scale(x): return x")
    world.write("site_lib", "import vllm.later\nfrom site_code import triple")
    importing = {**target("halve"), "replace": "site_lib:triple"}
    world.declare(patch(target("gone")), patch(importing, LATER | {"optional": True}, id="sound"))
    world.start()
    with pytest.raises(RuntimeError, match="mine") as raised:
        world.scores()
    assert "sound" not in str(raised.value)


def test_wrappers_stack_around_the_replacement_whatever_their_order(world):
    world.declare(
        patch(target(wrap="plus_one"), id="inner"),
        patch(),
        patch(target(wrap="times_ten"), id="outer"),
    )
    assert world.scores().scale(5) == 160
    assert [world.status(name).calls for name in ("inner", "mine", "outer")] == [1, 1, 1]


def test_two_replacers_of_one_target_are_an_error_that_names_both(world):
    world.declare(patch(), patch(id="other"))
    assert world.scores().scale(5) == 10
    with pytest.raises(RuntimeError, match=r"mine .* other .* both replace vllm\.scores:scale"):
        world.start()
    assert len(world.logged()) == 1


def test_switching_one_replacer_off_ends_the_conflict(world):
    world.declare(patch(), patch(id="other"))
    world.set(ASCEND_PATCH_OTHER="0")
    assert world.scores().scale(5) == 15


@pytest.mark.parametrize("polite", [True, False])
def test_another_plugins_wrapper_keeps_us_applied_and_survives_revert(world, polite):
    scores = world.scores()
    ours = scores.scale

    def theirs(x):
        return -ours(x)

    scores.scale = functools.wraps(ours)(theirs) if polite else theirs
    assert (scores.scale(5), world.status().state) == (-15, "applied")
    sys.modules["ascend_patches"].revert()
    assert scores.scale is theirs
    assert scores.scale(5) == -10


def test_a_target_that_another_plugin_replaces_is_reported_once(world):
    world.scores().scale = abs
    world.start()
    world.start()
    assert world.status().state == "failed"
    (warning,) = world.logged()
    assert "another plugin replaced vllm.scores:scale" in warning
    sys.modules["ascend_patches"].revert()
    assert world.scores().scale is abs


def test_another_plugins_method_in_a_functions_place_is_reported(world):
    world.write("theirs", "class Scaler:\n    def scale(self, x):\n        return x")
    world.scores().scale = importlib.import_module("theirs").Scaler().scale
    assert world.status().state == "failed"


def test_a_patch_that_is_turned_off_while_a_thread_reports_has_not_failed(world, monkeypatch):
    world.scores()
    manager = sys.modules["ascend_patches.patching.process"].manager()
    binding = sys.modules["ascend_patches.patching.binding"].Binding
    is_displaced = binding._is_displaced

    def overtaken(self):
        manager.suspend("mine", "disabled", "by an order")
        return is_displaced(self)

    monkeypatch.setattr(binding, "_is_displaced", overtaken)
    states = [next(r.state for r in manager.snapshot() if r.id == "mine") for _ in range(2)]
    assert states == ["applied", "disabled"]


def test_a_target_replaced_after_the_start_is_a_warning_even_in_strict_mode(world):
    world.set(ASCEND_PATCHES_STRICT="1")
    world.declare(patch(), patch(target("halve"), id="other"))
    world.start()
    world.scores().scale = abs
    assert world.scores().halve(1) == 3
    (warning,) = world.logged()
    assert "mine is not applied: another plugin" in warning


def test_after_revert_nothing_more_applies(world):
    import ascend_patches

    ascend_patches.revert()
    ascend_patches.revert()
    world.start()
    assert (world.scores().scale(5), world.status().state) == (10, "disabled")


def test_revert_reaches_a_method_that_was_bound_while_patched(world):
    world.declare(patch(target("Scorer.score", ["self", "x"], wrap="plus_one")))
    bound = world.scores().Scorer().score
    assert bound(5) == 6
    sys.modules["ascend_patches"].revert()
    assert bound(5) == 5


@pytest.mark.parametrize(
    ("role", "calls"), [("step", 3), ("bookkeeping", 0), ("upkeep", 0), ("traced", 0)]
)
def test_only_steps_are_counted(world, role, calls):
    world.declare(patch(target(role=role)))
    assert [world.scores().scale(x) for x in range(3)] == [0, 3, 6]
    assert world.status().calls == calls


def test_status_shows_an_operation_that_moved_to_torch(world):
    world.declare(patch(operation="scale"))
    world.scores()
    assert world.status().backend == "triton"
    sys.modules["ascend_patches.core.runtime"].demote("scale", "it does not compile")
    assert world.status().backend == "torch"
    assert "it does not compile" in world.status().reason


def test_one_info_line_says_what_applied(world):
    world.write("vllm.later", "def scale(x): return x")
    world.declare(patch(), patch(LATER, id="other"))
    world.start()
    world.scores().scale(1)
    world.start()
    importlib.import_module("vllm.later").scale(1)
    (line,) = world.logged(logging.INFO)
    assert "applied mine (torch) to vLLM 0.26.0 on 910b; not loaded yet: other" in line


def test_one_info_line_says_why_nothing_applied(bare):
    bare.install("vllm", "0.26.0")
    bare.set(ASCEND_PATCH_V2_LIBDEVICE="0")
    bare.start()
    bare.start()
    (line,) = bare.logged(logging.INFO)
    assert "applied nothing: no Ascend NPU was found" in line
    assert bare.logged() == []


def test_a_function_may_take_by_name_what_its_callers_pass_by_name(world):
    world.declare(patch(target(replace="by_name")))
    assert world.scores().scale(x=5) == 5


@pytest.mark.parametrize("role", ["step", "bookkeeping", "traced"])
def test_an_error_in_a_patch_is_logged_with_its_id_and_counted(world, role):
    world.declare(patch(target(replace="divide_by_zero", role=role)))
    with pytest.raises(ZeroDivisionError):
        world.scores().scale(5)
    (line,) = world.logged()
    assert "mine, at vllm.scores:scale: ZeroDivisionError" in line
    assert (world.status().errors, "ASCEND_PATCH_MINE=0" in line) == (1, True)


def test_a_users_text_in_an_error_cannot_forge_a_line_or_drive_a_terminal(world):
    world.write("site_code", "def triple(original, x): raise ValueError(x)")
    with pytest.raises(ValueError, match="ERROR"):
        world.scores().scale("你好\nERROR\x1b[2J\u202e")
    (line,) = world.logged()
    assert r"ValueError: 你好 ERROR\x1b[2J\u202e. " in line


def test_a_hook_that_patches_share_runs_once_and_stays_while_one_needs_it(world):
    world.write("vllm.later", "def scale(y): return y")
    shared = target(wrap="plus_one")
    world.declare(patch(shared), patch(shared, {**LATER, "optional": True}, id="other"))
    assert world.scores().scale(5) == 11
    assert (world.status().calls, world.status("other").calls) == (1, 1)
    importlib.import_module("vllm.later")
    assert (world.status("other").state, world.scores().scale(5)) == ("failed", 11)


@pytest.mark.parametrize("order", [1, -1])
def test_a_replacement_beneath_a_wrapper_that_never_calls_it_names_both(world, order):
    world.declare(
        *[patch(target(replace="too_small"), id="below"), patch(target(wrap="triple"), id="above")][
            ::order
        ]
    )
    world.write(
        "site_code", "def triple(original, x): return 3 * x\ntoo_small = lambda original, x: 0"
    )
    world.set(ASCEND_PATCHES_STRICT="1")
    world.start()
    with pytest.raises(RuntimeError, match="below would never run, because above wraps"):
        world.scores()


def test_a_sites_replacement_beneath_a_built_in_hook_names_both(bare):
    joined = target("Sampler._combine_outputs_with_spec_tokens", module="vllm.v1.sample.sampler")
    bare.declare(patch(joined))
    code, _, error = bare.cli("status", "--vllm", "0.23.0", "--device", "910b")
    assert code == 2
    assert re.search("v1_penalties .* and mine .* both replace", error)


def test_two_threads_may_import_two_targets_at_once(world):
    """Each patch's code needs the module that the other thread is importing."""
    world.write("meeting", "import threading; both = threading.Barrier(2)")
    for own, other in (("left", "right"), ("right", "left")):
        world.write(f"vllm.{own}", "import meeting; meeting.both.wait()\ndef scale(x): return x")
        world.write(f"{own}_code", f"import vllm.{other}\nfrom site_code import triple")
    sides = ("left", "right")
    world.declare(
        *(patch({**target(module=f"vllm.{s}"), "replace": f"{s}_code:triple"}, id=s) for s in sides)
    )
    world.set(VLLM_VERSION="0.26.0")
    world.write("torch_npu", "import types; npu = types.SimpleNamespace(is_initialized=bool)")
    script = """if True:
        import sys, threading, ascend_patches, vllm, meeting
        threads = [threading.Thread(target=__import__, args=[f"vllm.{s}"]) for s in sys.argv[1:]]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(vllm.left.scale(1), vllm.right.scale(1))
    """
    command = [sys.executable, "-c", script, *sides]
    assert subprocess.check_output(command, env=world.child_env(), timeout=60).split() == [
        b"3",
        b"3",
    ]


def test_a_patchs_own_module_may_be_imported_before_its_target(world):
    world.write("site_lib", "import vllm.scores\nfrom site_code import triple")
    world.declare(patch({**target(), "replace": "site_lib:triple"}))
    world.start()
    importlib.import_module("site_lib")
    assert (sys.modules["vllm.scores"].scale(5), world.logged()) == (15, [])
