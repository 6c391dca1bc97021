"""Reading a site's registry."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from ascend_patches.core.facts import Facts
from ascend_patches.core.gates import decide_all, holds
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry import loader
from ascend_patches.core.settings import Settings
from ascend_patches.errors import PatchError
from tests.support.world import FIXTURES, patch, target

FORMAT_1 = FIXTURES / "site_registry_format_1.yaml"
TEXT = FORMAT_1.read_text(encoding="utf-8")


def test_a_format_1_registry_still_patches(world):
    world.set(ASCEND_PATCHES_REGISTRY=FORMAT_1)
    scores = world.scores()
    assert (scores.scale(5), scores.Scorer().score(5), scores.FLAG) == (15, 6, False)
    explained = world.json("explain", "site_scale")
    assert (
        explained["symptom"] == "Scores come out at half their size, by about 50 µs a row too late."
    )
    assert (explained["vllm"], explained["cann"]) == (">=0.20,<0.30", ">=8.3")


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "  \n").encode(),
        TEXT.rstrip().encode(),
        f"---\n{TEXT}...\n".encode(),
        TEXT.replace("optional: true", "optional: Yes").encode(),
        TEXT.replace("role: upkeep", "role: Bookkeeping").encode(),
        TEXT.replace("params: [x]", "params: [x]\n        role:\n        optional:").encode(),
    ],
    ids=[
        "crlf",
        "bom",
        "utf-16",
        "trailing-spaces",
        "no-last-newline",
        "markers",
        "yes",
        "role",
        "blank",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    path = tmp_path / "site.yaml"
    path.write_bytes(saved)
    assert loader.read(path) == [replace(loader.read(FORMAT_1)[0], source=path)]


@pytest.mark.parametrize(
    ("old", "new", "line", "problem"),
    [
        ("symptom:", "symptoms:", 7, "unknown key 'symptoms'. Did you mean symptom?"),
        ("role:", "rol:", 32, "Did you mean role?"),
        ("notes:", "why:", 13, "'why' is given twice"),
        ("    why:", "    # why:", 6, "'why' is missing"),
        ("[ascend]", "[acsend]", 16, "Did you mean ascend?"),
        ("[ascend]", "ascend", 16, "must be a list"),
        ('">=0.20,<0.30"', "0.30", 14, "'0.30' is no version range"),
        ('">=0.20,<0.30"', "[0.20, 0.30]", 14, "must be text"),
        ("vllm.scores:scale", "vllm.scores.scale", 25, "must look like package.module:Class.name"),
        ("params: [x]", "wrap: a:b", 25, "exactly one of"),
        ("params: [x]", "role: step", 25, "'params' is missing"),
        ("params: [x]", "params: [[x]]", 26, "must be a list of names"),
        ("needs: [ascend]", "device: [310]", 16, "Did you mean 310p?"),
        ("needs: [ascend]", "when: [old]", 16, "Define it under 'conditions'"),
        ("needs: [ascend]", "effect: sped", 16, "Did you mean speed?"),
        ("needs: [ascend]", "[needs]: ascend", 16, "a key must be a name"),
        ("optional: true", "optional: ture", 33, "Did you mean true?"),
    ],
)
def test_a_mistake_is_reported_with_its_file_line_and_entry(tmp_path, old, new, line, problem):
    path = tmp_path / "site.yaml"
    path.write_text(TEXT.replace(old, new), encoding="utf-8")
    with pytest.raises(PatchError) as raised:
        loader.read(path)
    assert str(raised.value).startswith(f"{path}, line {line}, patch site_scale: ")
    assert problem in str(raised.value)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (b"format: 1\n", "'patches' is missing"),
        (b"- id: mine\n", "line 1, top level: expected keys and values, such as 'patches"),
        (b"patches: [mine]\n", "line 1, entry 1: expected keys and values, such as 'id"),
        (b"patches:\n  - why: w\n", "line 2, entry 1: 'id' is missing"),
        (b"patches:\n  - id: My-Patch\n", "takes only a-z"),
        (b"patches:\n  - {id: a, symptom: s, why: w, targets: []}\n", "at least one target"),
        (b"patches: []\nservices: []\n", "line 2, top level: 'services' is for the built-in"),
        (b"patches: &all [*all]\n", "32 levels"),
        (b"format: 2\nnew_key: 1\n", "Upgrade ascend_patches"),
        (b"patches:\n\t- id: mine\n", "line 2"),
        (b"tested:\n  vllm: >=0.20\n", "put version ranges in quotes"),
        ("format:\u00a01\npatches: []\n".encode(), "line 2.*non-breaking"),
        (TEXT.encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_registry_is_refused_in_one_line(tmp_path, content, problem):
    path = tmp_path / "site.yaml"
    path.write_bytes(content)
    with pytest.raises(PatchError, match=problem) as raised:
        loader.read(path)
    assert str(path) in str(raised.value)
    assert "\n" not in str(raised.value)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(0, len(TEXT)), st.integers(0, 40), st.text(":-[]{}*&!?,\"' \n=<>1a", max_size=4))
def test_no_slip_of_the_hand_gives_a_traceback(tmp_path_factory, start, length, typed):
    path = tmp_path_factory.getbasetemp() / "slipped.yaml"
    path.write_text(TEXT[:start] + typed + TEXT[start + length :], encoding="utf-8")
    try:
        outcomes = [str(found.source) for found in loader.read(path)]
    except PatchError as error:
        outcomes = [str(error)]
    assert all(outcome.startswith(str(path)) for outcome in outcomes)


@pytest.mark.parametrize(("taken", "where"), [("mine", "site.yaml"), ("mrope", "patch_registry")])
def test_an_id_that_is_taken_names_both_places(world, taken, where):
    world.declare(patch(), patch(target("halve"), id=taken))
    with pytest.raises(
        RuntimeError, match=rf"site.yaml, line \d+, patch {taken}: .*taken.*{where}"
    ):
        world.start()
    assert world.scores().scale(5) == 10
    assert len(world.logged()) == 1


def test_several_registries_add_up_and_a_repeated_one_counts_once(world):
    first = world.registry.rename(world.folder / "first.yaml")
    world.declare(patch(target(wrap="plus_one"), id="other"))
    world.set(ASCEND_PATCHES_REGISTRY=os.pathsep.join(map(str, (first, world.registry, first, ""))))
    assert world.scores().scale(5) == 16


def test_conditions_that_each_name_the_one_before_twice_are_read(bare):
    named = {"c00": {"vllm": ">=0.20"}}
    for n in range(30):
        named[f"c{n + 1:02}"] = {"when": [f"c{n:02}", f"c{n:02}"], "vllm": "<0.30"}
    bare.declare(patch(when=["c30", "c29"]), conditions=named)
    assert sorted(map(str, loader.read(bare.registry)[0].when.vllm)) == ["<0.30", ">=0.20"]


def test_conditions_that_pile_up_clauses_are_refused_at_the_limit(bare):
    named = {f"c{n + 1:03}": {"when": [f"c{n:03}"], "vllm": f"!=0.{n}"} for n in range(200)}
    bare.declare(conditions={"c000": {}, **named})
    with pytest.raises(PatchError, match=r"line \d+, condition c101: .* limit of 100 clauses"):
        loader.read(bare.registry)


def test_an_entry_may_name_its_options_and_give_its_effect_as_status_words_it(bare):
    bare.declare(patch(options=["top_k", "top_p"], effect="Fixes a crash"))
    (read,) = loader.read(bare.registry)
    assert (read.options, read.effect) == (("top_k", "top_p"), "crash")


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(10))


@pytest.mark.parametrize(
    ("variable", "content", "limit"),
    [
        ("REGISTRY", ALIASES + "? *a10\n: 1\n", "200,000 keys and values"),
        ("REGISTRY", "[" * 1_000_000, "32 levels"),
        ("REGISTRY", "#" * (5 << 20), "4 MiB"),
        ("TUNING", "[" * 1_000_000, "32 levels"),
        ("TUNING", '{"format": ' + "[" * 40 + "]" * 40 + "}", "32 levels"),
        ("TUNING", " " * (5 << 20), "4 MiB"),
    ],
    ids=range(6),
)
def test_a_file_past_a_limit_is_refused_with_that_limit(world, variable, content, limit):
    (world.folder / "huge").write_text(content)
    world.set(**{f"ASCEND_PATCHES_{variable}": world.folder / "huge"})
    assert world.cli("status")[0] == 2
    (message,) = world.logged()
    assert f"the limit of {limit}" in message


@pytest.mark.parametrize("master", ["0", "1"])
def test_pyyaml_needs_no_libyaml(bare, master):
    bare.set(ASCEND_PATCHES=master)
    script = "import sys; sys.modules['yaml._yaml'] = None; import yaml, ascend_patches as a; "
    script += "print(yaml.__with_libyaml__, a.status()[0].id)"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=bare.child_env(), text=True
    )
    assert printed.split() == ["False", loader.load()[0].id]


def test_a_newer_built_in_patch_gives_way_to_a_sites_id_and_to_its_replacement(bare):
    on_0_23 = ("--vllm", "0.23.0", "--vllm-ascend", "0.23.0", "--device", "910b")
    applies = {r["id"] for r in bare.json("status", *on_0_23)["patches"] if r["state"] == "pending"}
    facts = Facts(Version("0.23"), PROFILES["910b"], Version("0.23"))
    newer, symbol = next(
        (found.id, its.symbol)
        for found in loader.load()
        for its in found.targets
        if found.since
        and found.id in applies
        and its.action == "replace"
        and holds(its.when, facts)
    )
    ours = loader.load([declared(bare, patch(id=newer))])
    assert [found.source for found in ours if found.id == newer] == [bare.registry]
    ours = loader.load([declared(bare, patch(target(symbol.path, module=symbol.module)))])
    decisions = decide_all(ours, facts, Settings())
    assert decisions["mine"].state == "pending"
    assert f"replaces {symbol}" in decisions[newer].reason


def declared(world, entry):
    world.declare(entry)
    return world.registry


def test_no_target_in_the_front_end_waits_for_a_module_that_only_workers_load():
    in_front = ("vllm.config.", "vllm.sampling_params", "vllm.entrypoints.", "vllm.v1.engine.")
    in_workers = (".worker.", ".sampler", ".rejection_sampler", "model_runner")
    stuck = [
        entry.id
        for entry in (*loader.load(), *loader.services())
        if any(each.symbol.module.startswith(in_front) for each in entry.targets)
        for each in entry.targets
        if not each.optional and any(part in each.symbol.module for part in in_workers)
    ]
    assert stuck == []
