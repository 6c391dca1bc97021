"""A feature asks the registry about a release, by a condition's name, where `drift` can see it."""

import ast
import re
from pathlib import Path

import pytest

import ascend_patches

FEATURES = Path(ascend_patches.__file__).parent / "features"
# What gives a version, or a part of one.
NAMES = re.compile(
    r"packaging|_*(\w+_)?version(_\w*)?|Version|SpecifierSet|major|minor|\w+_release"
)
RANGE = re.compile(r"([<>=!~]*\d+\.\d+[.*\w]*,?)+")


def looks_at_a_version(node):
    match node:
        case ast.Attribute(attr="_version"):  # torch counts a tensor's edits in it
            return False
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
            return NAMES.fullmatch(name)
        case ast.ImportFrom(module=str(module)):
            return NAMES.fullmatch(module.partition(".")[0])
        case ast.Constant(value=str(text)):
            return RANGE.fullmatch(text)
        case ast.Compare(left=left, comparators=others):
            last_names = {ast.unparse(side).rpartition(".")[2] for side in (left, *others)}
            return last_names & {"release", "vllm", "vllm_ascend", "cann"}


def lines_with_versions(source):
    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if looks_at_a_version(node)})


def test_no_feature_compares_version_numbers():
    found = {
        str(path.relative_to(FEATURES)): lines
        for path in FEATURES.rglob("*.py")
        if (lines := lines_with_versions(path.read_text()))
    }
    assert found == {}, "name the fact under `conditions` in the registry"


@pytest.mark.parametrize(
    "line",
    [
        "from packaging.specifiers import SpecifierSet as Span",
        "old = engine.release < 14",
        "old = facts.vllm in span",
        "number = facts.vllm.minor",
        "old = vllm.__version__.startswith(prefix)",
        "old = vllm_version_is(wanted)",
        "number = vllm_release()",
        "drivers = drivers_in_use('0.15')",
        "span = '>=0.27,<0.34'",
    ],
)
def test_each_way_of_comparing_them_is_found(line):
    assert lines_with_versions(f"'''Before 0.27.'''\nfine = holds('v1_exists')\n{line}") == [3]
