"""Imports go one way. Those inside functions count too."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = [
    *("errors", "core", "drift", "patching", "device", "harness", "features", "self_check"),
    *("server", "diagnosis", "__init__", "remote", "cli", "__main__"),
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "ascend_patches").rglob("*.py")
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {module: set(imports_of(path)) for module, path in FILES.items()}
OURS = {module: imported & FILES.keys() for module, imported in IMPORTS.items()}


def layer_of(module):
    return LAYERS.index([*module.split("."), "__init__"][1])


def test_no_layer_imports_one_above_it():
    upwards = [(a, b) for a in OURS for b in OURS[a] if layer_of(b) > layer_of(a)]
    assert upwards == []


@pytest.mark.parametrize("depth", [3, None], ids=["folders", "modules"])
def test_there_is_no_circle(depth):
    graph = {}
    for module, imported in OURS.items():
        importer, *others = (".".join(name.split(".")[:depth]) for name in (module, *imported))
        graph.setdefault(importer, set()).update(set(others) - {importer})
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_the_package_imports_no_test_tool():
    tools = {"unittest", "pytest", "tests", "benchmarks", "ascend_patches_testbed"}
    assert [(a, b) for a in IMPORTS for b in IMPORTS[a] if b.split(".")[0] in tools] == []


def test_only_the_runtimes_own_functions_change_its_state():
    writes = [
        f"{module}: {ast.unparse(node)}"
        for module, path in FILES.items()
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "runtime"
        if not isinstance(node.ctx, ast.Load) or node.attr.startswith("_")
    ]
    assert writes == []
