"""`ascend-patches drift` on small made-up releases, pinned by the real script."""

import functools
import json
import runpy
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from ascend_patches.cli.main import main
from ascend_patches.core import process
from ascend_patches.core.registry import loader
from ascend_patches.drift import baseline

pin_releases = runpy.run_path(str(Path(__file__).parents[2] / "scripts/pin_releases.py"))["main"]

SAMPLER = """\
from vllm.flags import HAS_TRITON, OTHER

class Base:
    pass

class Sampler(Base):
    def apply(self, logits, counts):
        scale = counts.sum()
        if scale:
            logits = logits / scale
        logits.clamp_(0)
        return logits

def ban(logits, words):
    for word in words:
        logits[word] = 0
    logits.sync()
    return logits
"""
NEWER = SAMPLER.replace("clamp_(0)", "clamp_(1)")
REGISTRY = """\
tested: {vllm: ">=0.20,<0.23"}
patches:
  - id: penalties
    symptom: s
    why: w
    watches: [vllm.kernels:kernel]
    targets:
      - {target: "vllm.sampler:Sampler.apply", params: [self, logits, counts], replace: "m:f"}
      - {target: "vllm.sampler:HAS_TRITON", value: "m:f"}
      - {target: "vllm.late:start", vllm: ">=0.30,<0.31", params: [], wrap: "m:f"}
      - {target: "triton.runtime.jit:JITFunction.run", params: [self, ...], wrap: "m:f"}
  - id: words
    symptom: s
    why: w
    skip:
      - {vllm: ">=0.40", reason: no such target}
      - {vllm: ">=0.21", needs: [triton], reason: mended on some chips}
    targets: [{target: "vllm.sampler:ban", params: [logits, ...], replace: "m:f"}]
  - id: runner
    symptom: s
    why: w
    targets: [{target: "vllm_ascend.runner:sample", params: [logits], replace: "m:f"}]
"""
SITE = """\
patches:
  - id: ours
    symptom: s
    why: w
    targets: [{target: "vllm.site:hook", params: [x], wrap: "m:f"}]
"""
APPLY, BAN, HOOK = "vllm.sampler:Sampler.apply", "vllm.sampler:ban", "vllm.site:hook"


def release(folder, version, package="vllm", **modules):
    defaults = {
        "vllm": {"sampler": SAMPLER, "site": "def hook(x):\n    return x\n"},
        "vllm_ascend": {"runner": "def sample(logits):\n    return logits\n"},
    }
    (folder / package).mkdir(parents=True)
    modules = {"__init__": "raise SystemExit('imported')", **defaults[package], **modules}
    for name, text in modules.items():
        if text is not None:
            (folder / package / f"{name}.py").write_text(text)
    if version:
        info = folder / f"{package}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
        )
        (info / "WHEEL").write_text("Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
    return folder


def wheel(folder, path):
    with zipfile.ZipFile(path, "w") as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
    return path


@pytest.fixture
def pin(tmp_path, monkeypatch):
    """Make the registry and baseline above the built-in ones, with pip seeing only `index`."""
    registry, pins = tmp_path / "registry.yaml", tmp_path / "pins.json"
    registry.write_text(REGISTRY)
    process.manager()
    monkeypatch.setattr(loader, "BUILT_IN", registry)
    real_load = baseline.load
    monkeypatch.setattr(baseline, "load", lambda path=pins: real_load(path))
    (tmp_path / "index").mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    monkeypatch.delenv("VLLM_VERSION", raising=False)
    monkeypatch.delenv("ASCEND_PATCHES_REGISTRY", raising=False)
    held = tmp_path / "held"
    release(held / "vllm-0.20.0", "0.20.0")
    release(held / "vllm-0.22.0", "0.22.0", sampler=NEWER, kernels="def kernel(): return 1")
    release(held / "vllm-ascend-0.20.0rc1", "0.20.0rc1", "vllm_ascend")

    def pin(*args):
        return pin_releases([*map(str, args), f"--registry={registry}", f"--baseline={pins}"])

    assert pin("--folder", held) == 0
    return pin


@pytest.fixture
def build(tmp_path):
    return functools.partial(release, tmp_path / "build")


@pytest.fixture
def drift(pin, capsys):
    def drift(*args):
        code = main(["drift", *map(str, args), "--json"])
        report = json.loads(capsys.readouterr().out)
        found = {s["symbol"]: s for patch in report["patches"] for s in patch["symbols"]}
        return code, {**report, **found}

    return drift


@pytest.fixture
def refusal(pin, capsys):
    def refusal(*args):
        assert main(["drift", *map(str, args)]) == 2
        return capsys.readouterr().err

    return refusal


@pytest.fixture
def site(tmp_path, monkeypatch, pin):
    (tmp_path / "site.yaml").write_text(SITE)
    monkeypatch.setenv("ASCEND_PATCHES_REGISTRY", str(tmp_path / "site.yaml"))
    installed = release(tmp_path / "installed", "0.20.0")
    monkeypatch.syspath_prepend(installed)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    return installed


@pytest.mark.parametrize("version", ["0.20.0", "0.20.0+empty", "0.20.0rc1", "0.20.1.dev5+g1a2b3c"])
def test_a_build_of_a_pinned_release_is_unchanged(drift, build, version):
    code, report = drift(build(version))
    assert (code, report[APPLY]["state"]) == (0, "unchanged")
    assert report[APPLY]["compared_with"] == "pinned vLLM 0.20.0"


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
    assert (code, report[APPLY]["compared_with"]) == (0, "pinned vLLM 0.22.0")
    assert "outside the tested range" in report["notes"][0]


@pytest.mark.parametrize(
    ("kernels", "state"), [("def kernel(): return 2", "changed"), ("", "gone")]
)
def test_a_watch_needs_attention_like_a_target(drift, build, kernels, state):
    code, report = drift(build("0.22.0", sampler=NEWER, kernels=kernels))
    assert (code, report["vllm.kernels:kernel"]["state"]) == (1, state)


def test_what_the_registry_does_not_use_there_is_no_alarm(drift, build):
    without_ban = NEWER.partition("def ban")[0]
    code, report = drift(build("0.40.0", sampler=without_ban, kernels="def kernel(): return 1"))
    assert (code, report[BAN]["detail"]) == (0, "no such target")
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


def test_vllm_version_overrides_a_builds_own(drift, build, monkeypatch):
    folder = build("7.0+vendor")
    assert drift(folder)[0] == 1
    monkeypatch.setenv("VLLM_VERSION", "0.20.0")
    assert drift(folder)[0] == 0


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
    assert "the index has 0.26.0rc1, but" in refusal("vllm-ascend==0.26")


def test_with_no_pip_the_cure_is_ensurepip(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    assert "ensurepip" in refusal("0.20.0")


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


def test_pinning_keeps_earlier_releases_and_no_source_text(pin, drift, build, tmp_path):
    folder = build("0.21.0", sampler=SAMPLER.replace("sync", "flush"))
    assert drift(folder)[0] == 1
    assert pin(wheel(folder, tmp_path / "vllm.whl")) == 0
    assert drift(folder)[0] == drift(tmp_path / "held/vllm-0.20.0")[0] == 0
    assert "logits" not in (tmp_path / "pins.json").read_text()


def test_a_value_that_is_an_imported_function_is_pinned_by_its_code(pin, drift, build):
    folder = build("0.21.0", flags="def HAS_TRITON(): return 1")
    assert pin(folder) == drift(folder)[0] == 0
    (folder / "vllm/flags.py").write_text("def HAS_TRITON(): return 2")
    assert drift(folder)[1]["vllm.sampler:HAS_TRITON"]["state"] == "changed"


def test_pinning_says_where_the_registry_is_wrong(pin, build, capsys):
    assert pin(build("0.30.0")) == 1
    assert "vLLM 0.30.0, penalties: vllm.late:start is gone" in capsys.readouterr().out


def test_pinning_fetches_a_release_that_lacks_a_new_symbol(pin, tmp_path):
    folder = tmp_path / "held/vllm-ascend-0.20.0rc1"
    (tmp_path / "registry.yaml").write_text(f"{REGISTRY}    watches: [vllm_ascend.runner:step]\n")
    assert pin() == 2
    wheel(folder, tmp_path / "index/vllm_ascend-0.20.0rc1-py3-none-any.whl")
    assert pin() == 0
    assert "vllm_ascend.runner:step" in (tmp_path / "pins.json").read_text()
