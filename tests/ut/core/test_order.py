"""The order in which patches wrap a target that they share."""

import random
import re

import pytest
import yaml

from ascend_patches.core.registry import loader
from ascend_patches.errors import PatchError
from tests.support.world import patch, target

TEXT = loader.BUILT_IN.read_text("utf-8")
ON_0_23 = ("--vllm", "0.23.0", "--vllm-ascend", "0.23.0", "--device", "910b")


def chains(patches):
    found = {}
    for one in patches:
        for its in one.targets:
            if its.action != "replace":
                found.setdefault(its.symbol, {})[its.code, one.id] = None
    # Of patches that share a hook, any may come first.
    return {symbol: [code for code, _ in chain] for symbol, chain in found.items()}


@pytest.fixture
def built_in(tmp_path, monkeypatch):
    """Load this text as the built-in registry."""
    monkeypatch.setattr(loader, "BUILT_IN", tmp_path / "registry.yaml")

    def load(text):
        loader.BUILT_IN.write_text(text, "utf-8")
        loader._built_in.cache_clear()
        return (*loader.load(), *loader.services())

    yield load
    loader._built_in.cache_clear()


@pytest.mark.parametrize("seed", range(3))
def test_shuffling_the_built_in_entries_changes_no_chain(built_in, seed):
    content = yaml.load(TEXT, yaml.CBaseLoader)
    for section in ("patches", "services"):
        random.Random(seed).shuffle(content[section])
    shuffled = built_in(yaml.dump(content, Dumper=yaml.CSafeDumper, sort_keys=False))
    assert [one.id for one in shuffled] != [one.id for one in built_in(TEXT)]
    assert chains(shuffled) == chains(built_in(TEXT))


@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        ("v1_grammar_mask", "v1_reduce_sample"),
        ("v1_async_history", "min_tokens"),
        ("v2_step_310p", "v2_seeded_prefill_310p"),
    ],
)
def test_the_orders_that_a_right_result_needs(inner, outer):
    ids = [one.id for one in loader.load()]
    assert ids.index(inner) < ids.index(outer)


def test_two_built_in_wrappers_in_no_stated_order_are_an_error(built_in):
    text = re.sub(r"after: \[v2_step_310p\].*", "", TEXT)
    line = text[: text.index("- id: v2_seeded_prefill_310p")].count("\n") + 1
    with pytest.raises(PatchError, match=f"line {line}, .* it and v2_step_310p both wrap"):
        built_in(text)


def wrappers(**after_of):
    codes = {"plus": "plus_one", "times": "times_ten"}
    return [patch(target(wrap=codes[id]), id=id, **keys) for id, keys in after_of.items()]


@pytest.mark.parametrize(
    ("entries", "result", "chain"),
    [
        (wrappers(plus={}, times={}), 110, ["times", "plus"]),
        (wrappers(times={}, plus={}), 101, ["plus", "times"]),
        (wrappers(plus={"after": ["times", "mrope"]}, times={}), 101, ["plus", "times"]),
    ],
)
def test_a_sites_patches_wrap_in_file_order_unless_after_says_otherwise(
    world, entries, result, chain
):
    world.declare(*entries)
    assert world.scores().scale(5) == result
    assert world.json("explain", "plus")["chains"] == {"vllm.scores:scale": chain}
    assert " > ".join(chain) in world.cli("explain", "plus")[1]


def test_a_sites_wrapper_is_outside_the_built_in_ones(bare):
    runner = "vllm_ascend.worker.model_runner_v1"
    bare.declare(patch(target("NPUModelRunner.sample_tokens", module=runner, wrap="plus_one")))
    (chain,) = bare.json("explain", "mine", *ON_0_23)["chains"].values()
    assert (chain[0], chain[-1]) == ("mine", "v1_grammar_mask")


@pytest.mark.parametrize(
    ("plus", "times", "problem"),
    [
        (["times"], ["plus"], "circle: plus after times after plus"),
        (["plus"], [], "circle: plus after plus"),
        (["tims"], [], "'tims', which is no patch. Did you mean times?"),
    ],
)
def test_a_wrong_order_is_an_error_with_its_line(bare, plus, times, problem):
    bare.declare(*wrappers(plus={"after": plus}, times={"after": times}))
    with pytest.raises(PatchError, match=f"line 2, patch plus: .*{re.escape(problem)}"):
        loader.load([bare.registry])
