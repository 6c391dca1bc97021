"""`ascend-patches drift` on small made-up releases, pinned by the real script."""

import subprocess
import sys
import tarfile

import pytest

from ascend_patches.cli.main import main
from tests.support.fake_releases import (
    APPLY,
    BAN,
    HOOK,
    NEWER,
    REGISTRY,
    SAMPLER,
    SITE,
    release,
    wheel,
)


@pytest.mark.parametrize("version", ["0.20.0", "0.20.0+empty", "0.20.0rc1", "0.20.1.dev5+g1a2b3c"])
def test_a_build_of_a_pinned_release_is_unchanged(drift, build, version):
    code, report = drift(build(version))
    assert (code, report[APPLY]["state"]) == (0, "unchanged")
    assert report[APPLY]["compared_with"] == "pinned vLLM 0.20.0"


def test_the_released_json_keys_are_kept(drift, build):
    _, report = drift(build("0.20.0"))
    assert report.keys() >= {"ok", "examined", "patches", "notes"}
    assert report["examined"][0].keys() >= {"package", "version", "release"}
    assert report["patches"][0].keys() >= {"id", "state", "needs_attention", "symbols"}


def test_a_development_build_may_still_have_the_last_releases_code(drift, build):
    code, report = drift(build("0.22.0.dev9"))
    assert (code, report[APPLY]["compared_with"]) == (0, "pinned vLLM 0.20.0")


def test_comments_docstrings_formatting_and_neighbours_do_not_count(drift, build):
    text = SAMPLER.replace("counts):", 'counts,\n    ):\n        """Doc."""  # note\n')
    text = text.replace("logits / scale", "(logits\n/ scale)").replace("OTHER", "A, B")
    assert drift(build("0.20.0", sampler=f"{text}\ndef extra(): pass\n"))[0] == 0


def test_a_vendors_edit_is_shown_without_the_original(drift, build):
    code, report = drift(build("0.20.0+vendor", sampler=SAMPLER.replace("/ scale", "* scale")))
    assert (code, report[APPLY]["state"], report[BAN]["state"]) == (1, "changed", "unchanged")
    assert [line for line in report[APPLY]["diff"] if line[0] != " "] == [
        "- (1 pinned statement)",
        "+         logits = logits * scale",
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("        logits.clamp_(0)\n", "            logits.clamp_(0)\n"),
        ("        logits.clamp_(0)\n", ""),
        ("clamp_(0)", "clamp_(0.0)"),
        ("    def apply", "    @staticmethod\n    def apply"),
        ("logits, counts)", "logits, counts=None)"),
        ("def ban", "Sampler.apply = print\ndef ban"),
    ],
)
def test_any_edit_to_the_structure_counts(drift, build, old, new):
    assert drift(build("0.20.0", sampler=SAMPLER.replace(old, new)))[1][APPLY]["state"] == "changed"


def test_against_shows_both_sides(pin, build, tmp_path, capsys):
    newer = build("0.22.0", sampler=NEWER)
    assert main(["drift", str(newer), "--against", str(tmp_path / "held/vllm-0.20.0")]) == 1
    text = capsys.readouterr().out
    assert "-     logits.clamp_(0)\n  +     logits.clamp_(1)" in text
    assert "Needs attention: penalties." in text


def test_a_newer_release_is_compared_with_the_newest_pinned(drift, build):
    code, report = drift(build("0.25.0", sampler=NEWER, kernels="def kernel(): return 1"))
    assert (report[APPLY]["state"], report[APPLY]["compared_with"]) == (
        "unchanged",
        "pinned vLLM 0.22.0",
    )
    assert (code, report["examined"][0]["release"]) == (0, "0.25.0")
    assert not any(patch["untested"] for patch in report["patches"])


def test_on_a_newer_release_a_start_would_skip_only_what_has_changed(drift, build):
    code, report = drift(build("0.25.0", sampler=NEWER, kernels="def kernel(): return 2"))
    assert (code, [patch["untested"] for patch in report["patches"]]) == (1, [True, False, False])
    assert "A start would skip penalties:" in report["notes"][0]


@pytest.mark.parametrize(
    ("kernels", "state"), [("def kernel(): return 2", "changed"), ("", "gone")]
)
def test_a_watch_needs_attention_like_a_target(drift, build, kernels, state):
    code, report = drift(build("0.22.0", sampler=NEWER, kernels=kernels))
    assert (code, report["vllm.kernels:kernel"]["state"]) == (1, state)


def test_what_the_registry_does_not_use_there_is_no_alarm(drift, build):
    without_ban = NEWER.partition("def ban")[0]
    _, report = drift(build("0.40.0", sampler=without_ban, kernels="def kernel(): return 1"))
    assert (report["patches"][1]["needs_attention"], report[BAN]["detail"]) == (
        False,
        "no such target",
    )
    assert report["vllm.late:start"]["state"] == "unused"
    assert report["triton.runtime.jit:JITFunction.run"]["state"] == "not examined"


def test_a_skip_on_some_chips_does_not_hide_a_lost_target(drift, build):
    namesake = "def ban(user):\n    return user.block()\n"
    _, report = drift(build("0.22.0", sampler=NEWER.partition("def ban")[0], users=namesake))
    assert report[BAN]["state"] == "gone"


@pytest.mark.parametrize(
    ("modules", "symbol", "home"),
    [
        ({"sampler": None, "core": SAMPLER}, APPLY, "vllm.core:Sampler.apply"),
        (
            {"sampler": "from .core import Sampler", "core": SAMPLER},
            APPLY,
            "vllm.core:Sampler.apply",
        ),
        ({"sampler": "from vllm.core import ban", "core": SAMPLER}, BAN, "vllm.core:ban"),
        ({"sampler": SAMPLER.replace("def ban", "def forbid")}, BAN, "vllm.sampler:forbid"),
        ({"sampler": SAMPLER.replace("Sampler", "Picker")}, APPLY, "vllm.sampler:Picker.apply"),
        (
            {"sampler": "class Base:\n def apply(self): pass\nclass Sampler(Base): pass"},
            APPLY,
            "vllm.sampler:Base.apply",
        ),
    ],
)
def test_a_move_says_where_to(drift, build, modules, symbol, home):
    code, report = drift(build("0.20.0", **modules))
    assert (code, report[symbol]["state"], report[symbol]["moved_to"]) == (1, "moved", home)


def test_a_wrong_signature_needs_attention_even_where_nothing_changed(drift, build):
    folder = build("0.20.0", sampler=SAMPLER.replace("logits, counts)", "logits, *, ctx)"))
    code, report = drift(folder, "--against", folder)
    assert (code, report[APPLY]["signature_changed"]) == (1, True)
    assert "takes (self, logits, ctx)" in report[APPLY]["detail"]


def test_a_folder_with_no_version_is_taken_for_the_release_most_like_it(drift, build):
    code, report = drift(build(None) / "vllm")
    assert (code, report["examined"][0]["release"]) == (0, "0.20.0")


def test_a_checkout_gives_its_version_in_version_py(drift, build):
    folder = build(None, _version="__version__: str\n__version__ = version = '0.22.0'\n")
    assert drift(folder)[1][APPLY]["state"] == "changed"


@pytest.mark.parametrize("label", ["7.0+vendor", "0.0.0", "0.22.1.dev4", "0.22.0+vendor"])
def test_a_build_with_a_doubtful_label_is_taken_for_the_release_of_its_code(drift, build, label):
    code, report = drift(build(label))
    assert (code, report["notes"]) == (0, [f"vLLM {label} (taken for 0.20.0): its code says so."])


@pytest.mark.parametrize("name", ["ASCEND_PATCHES_VLLM", "VLLM_VERSION"])
def test_an_override_outranks_the_code(drift, build, monkeypatch, name):
    monkeypatch.setenv(name, "0.22.0")
    code, report = drift(build("7.0+vendor"))
    assert (code, report[APPLY]["compared_with"]) == (1, "pinned vLLM 0.22.0")


def test_a_folder_of_both_checkouts_has_both_examined(drift, tmp_path):
    release(tmp_path / "both/vllm", "0.20.0")
    release(tmp_path / "both/vllm-ascend", "0.20.0", "vllm_ascend", runner="")
    _, report = drift(tmp_path / "both")
    assert [patch["state"] for patch in report["patches"]] == ["unchanged", "unchanged", "gone"]


def test_a_version_is_fetched_from_the_users_index_for_any_platform(drift, build, tmp_path):
    name = "vllm-0.20.0-cp38-abi3-manylinux_2_39_aarch64.whl"
    wheel(build("0.20.0", sampler=NEWER), tmp_path / "index" / name)
    code, report = drift("0.20.0+empty")
    assert (code, report[APPLY]["state"]) == (1, "changed")
    assert "public release" in report["notes"][0]


def test_an_sdist_is_fetched_and_never_built(drift, build, tmp_path):
    folder = build(None, "vllm_ascend")
    (folder / "PKG-INFO").write_text("Name: vllm_ascend\nVersion: 0.27.1rc1\n")
    (folder / "setup.py").write_text(f"open({str(tmp_path / 'built')!r}, 'w')")
    with tarfile.open(tmp_path / "index/vllm_ascend-0.27.1rc1.tar.gz", "w:gz") as archive:
        archive.add(folder, "vllm_ascend-0.27.1rc1")
    code, report = drift("vllm-ascend==0.27.1rc1")
    assert (code, report["examined"][0]["version"]) == (0, "0.27.1rc1")
    assert not (tmp_path / "built").exists()


def test_with_no_index_the_cure_is_a_file(refusal):
    assert "give drift that file" in refusal("0.99.0")


def test_a_release_that_the_index_lacks_names_its_neighbours(refusal, tmp_path):
    for version in ("0.25.0", "0.26.0rc1"):
        (tmp_path / f"index/vllm_ascend-{version}-py3-none-any.whl").touch()
    assert "0.25.0, 0.26.0rc1" in refusal("vllm-ascend==0.26")


def test_bad_input_is_named(refusal, build, tmp_path):
    (tmp_path / "cut.whl").write_bytes(b"PK")
    held = tmp_path / "held"
    assert "neither a file, a folder nor a release" in refusal("torch==2.9")
    assert "neither a file, a folder nor a release" in refusal(tmp_path / "absent.whl")
    assert "not a readable wheel" in refusal(tmp_path / "cut.whl")
    assert "holds neither" in refusal(tmp_path / "index")
    assert "2 copies of vLLM" in refusal(held)
    assert "holds no vLLM" in refusal(held / "vllm-0.20.0", "--against", *held.glob("*ascend*"))
    assert "vllm/sampler.py of vLLM 0.20.0 does not parse" in refusal(build("0.20.0", sampler="("))


def test_a_sites_patch_is_compared_with_the_installed_source(drift, build, site):
    code, report = drift(build("0.20.0", site="def hook(x):\n    return -x\n"))
    assert (code, report[HOOK]["compared_with"]) == (1, "installed vLLM 0.20.0")
    assert report[HOOK]["diff"][1:] == ["-     return x", "+     return -x"]


def test_against_outranks_the_installed_source(drift, build, site):
    folder = build("0.20.0", site="from .hooks import hook", hooks="def hook(x):\n    return -x\n")
    assert drift(folder, "--against", folder)[1][HOOK]["state"] == "unchanged"


def test_with_nothing_to_compare_a_sites_patch_is_checked_by_its_parameters(drift, site):
    code, report = drift(site)
    assert (code, report[HOOK]["detail"]) == (0, "checked by existence and parameters alone")
    (site / "vllm/site.py").write_text("def hook(x, y): pass")
    assert drift(site)[0] == 1


def test_drift_imports_neither_vllm_nor_torch(build):
    script = (
        "import sys; from ascend_patches.cli.main import main; code = main(sys.argv[1:]);"
        "print(code, {'vllm', 'vllm_ascend', 'torch'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, "drift", str(build("0.26.0"))]
    assert subprocess.check_output(command, text=True).endswith("1 set()\n")


@pytest.fixture
def pair(tmp_path):
    def pair(name, vllm, vllm_ascend, **modules):
        first = release(tmp_path / name / "vllm", vllm, **modules)
        return first, release(tmp_path / name / "ascend", vllm_ascend, "vllm_ascend")

    return pair


def test_two_sources_are_compared_with_two_others(drift, pair):
    new, old = pair("new", "0.20.0", "0.20.0", sampler=NEWER), pair("old", "0.21.0", "0.21.0")
    for against in (["--against", *old], ["--against", old[0], "--against", old[1]]):
        code, report = drift(*new, *against)
        assert (code, report[APPLY]["compared_with"]) == (1, "vLLM 0.21.0")
        assert report["vllm_ascend.runner:sample"]["compared_with"] == "vllm-ascend 0.21.0"
    assert drift("--against", old[0], new[0])[1][APPLY]["compared_with"] == "vLLM 0.21.0"


def test_one_build_of_each_package_is_needed(refusal, tmp_path):
    assert "both hold vLLM" in refusal(*(tmp_path / "held").glob("vllm-0*"))
    assert "name what to examine" in refusal()
    assert "Fetching" not in refusal("0.20.0", "vllm-ascnd==0.20.0")


@pytest.fixture
def fixed_upstream(pin, tmp_path):
    """vllm-ascend 0.24 has the fix of `penalties`, and of `words` on all but the 310P."""
    registry = REGISTRY.replace(
        "    watches:", '    skip: [{vllm_ascend: ">=0.24", reason: it has the fix}]\n    watches:'
    ).replace(
        'vllm: ">=0.21", needs: [triton]',
        'vllm_ascend: ">=0.24", device: [910b, 910c, "950", "960"]',
    )
    (tmp_path / "registry.yaml").write_text(registry)


NEWEST = {"sampler": NEWER, "kernels": "def kernel(): return 1"}
CHIPS = ["910b", "910c", "950", "960", "310p"]


def test_the_pair_decides_what_is_in_use(drift, pair, fixed_upstream):
    vllm, vllm_ascend = pair("new", "0.22.0", "0.24.0")
    assert drift(vllm)[1][APPLY]["state"] == "changed"
    code, report = drift(vllm, vllm_ascend)
    assert (code, report[APPLY]["detail"]) == (0, "it has the fix")


@pytest.mark.parametrize("modules", [NEWEST, {"sampler": NEWER, "kernels": ""}])
def test_a_built_in_patch_is_never_offered_for_forcing(drift, pair, fixed_upstream, modules):
    """Unchanged, it applies by itself."""
    code, report = drift(*pair("new", "0.23.0", "0.23.0", **modules))
    assert (code, report["safe_to_force"]) == (modules != NEWEST, {})


def test_a_sites_patch_is_safe_to_force_while_it_is_unchanged_and_upstream_lacks_its_fix(
    drift, pair, site, tmp_path
):
    skip = '    skip: [{vllm_ascend: ">=0.22", device: [910b, 910c, "950", "960"], reason: r}]\n'
    (tmp_path / "site.yaml").write_text(f'tested: {{vllm: "<0.20"}}\n{SITE}{skip}')
    _, report = drift(*pair("fixed", "0.22.0", "0.22.0"))
    assert report["safe_to_force"] == {"ASCEND_PATCH_OURS": ["310p"]}
    _, report = drift(*pair("edited", "0.20.0", "0.20.0", site="def hook(x): return -x"))
    assert report["safe_to_force"] == {}


def test_a_patch_with_nothing_to_compare_is_not_safe_to_force(drift, pair, site, tmp_path):
    (tmp_path / "site.yaml").write_text(f'tested: {{vllm: "<0.20"}}\n{SITE}')
    _, report = drift(site, pair("new", "0.20.0", "0.20.0")[1])
    assert report["safe_to_force"] == {}
    assert "nothing to compare ours with" in report["notes"][-1]
    _, report = drift(*pair("newer", "0.20.0", "0.20.0"))
    assert report["safe_to_force"] == {"ASCEND_PATCH_OURS": CHIPS}


def test_without_vllm_ascend_nothing_is_safe_to_force(build, site, tmp_path, capsys):
    (tmp_path / "site.yaml").write_text(f'tested: {{vllm: "<0.20"}}\n{SITE}')
    assert main(["drift", str(build("0.20.0"))]) == 1
    text = capsys.readouterr().out
    assert "=force" not in text
    assert "give both packages" in text


def test_a_force_that_is_set_and_would_do_harm_is_named(drift, pair, fixed_upstream, monkeypatch):
    monkeypatch.setenv("ASCEND_PATCH_WORDS", "force")
    _, report = drift(*pair("new", "0.24.0", "0.24.0", **NEWEST))
    assert "Remove ASCEND_PATCH_WORDS=force on the 910b, 910c, 950, 960:" in report["notes"][-1]


@pytest.mark.parametrize(("span", "code"), [("<0.20", 1), ("<0.21", 0)])
def test_a_release_outside_a_sites_tested_range_needs_attention(
    drift, build, site, tmp_path, span, code
):
    (tmp_path / "site.yaml").write_text(f'tested: {{vllm: "{span}"}}\n{SITE}')
    exit_code, report = drift(build("0.20.0"))
    assert (exit_code, report[HOOK]["state"]) == (code, "unchanged")
    assert [patch["id"] for patch in report["patches"] if patch["needs_attention"]] == [
        "ours"
    ] * code


def test_the_packages_own_hooks_are_pinned_and_watched_too(pin, drift, build, tmp_path):
    (tmp_path / "registry.yaml").write_text(REGISTRY + SITE.replace("patches:", "services:"))
    assert pin("--folder", tmp_path / "held") == 0
    code, report = drift(build("0.20.0", site="def hook(x):\n    return -x\n"))
    assert (code, report["services"][0]["state"]) == (1, "changed")
