"""Finds the upstream names that a patch's code reads, from its source.

A value is upstream's if it comes from an import of vLLM or vllm-ascend, or from a parameter, field
or result that is annotated `Any`, or not at all. So is whatever is taken from such a value. To say
that a value is ours, annotate it with its class, or test it with `isinstance`.
"""

import ast
import functools
import queue
import re
from concurrent import futures
from pathlib import Path

import numpy as np
import torch

import ascend_patches

ROOT = Path(ascend_patches.__file__).parent.parent
UPSTREAM = ("vllm", "vllm_ascend")
# The other files take plain tensors or our own records, and know nothing of vLLM.
FOLLOWED = re.compile(
    r"(?!.*(ops|kernels|reference)(\.|$))\w+\.(features\.|server\.(?!control|rank)|harness\.audits)"
)
LIBRARY_TYPES = (
    *(list, dict, set, str, bytes, int, float, tuple, type, type(lambda: 0), np.ndarray),
    *(torch.Tensor, torch.device, torch.dtype, torch.Generator, torch.Stream, torch.Event),
    *(queue.Queue, futures.Future),
)
LIBRARY_METHODS = {name for kind in LIBRARY_TYPES for name in dir(kind)} | {"_replace"}
LIBRARY_FIELDS = {
    *("shape", "ndim", "dtype", "device", "type", "size", "T", "values", "indices"),
    *(name for name in LIBRARY_METHODS if name.startswith(("__", "is_"))),
}
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Module:
    def __init__(self, root, name):
        stem = root / name.replace(".", "/")
        self.root, self.name = root, name
        self.file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        tree = ast.parse(self.file.read_bytes())
        self.imports, self.defined = {}, {}
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if isinstance(node, ast.ImportFrom):
                    self.imports[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                else:
                    first = alias.name.partition(".")[0]
                    self.imports[alias.asname or first] = alias.name if alias.asname else first
        for node in tree.body:
            targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
            for target in targets:
                self.defined[getattr(target, "id", None) or getattr(node, "name", None)] = node

    def dotted(self, node):
        """The full name of a global, such as `vllm.envs.X`, or None for any other expression."""
        if isinstance(node, ast.Attribute):
            owner = self.dotted(node.value)
            return owner and f"{owner}.{node.attr}"
        name = getattr(node, "id", "")
        return f"{self.name}.{name}" if name in self.defined else self.imports.get(name)

    def ours(self, dotted):
        """The module and the top-level definition that a name of ours lies in."""
        parts = (dotted or "").split(".")
        for count in range(len(parts) - 1, 0, -1):
            stem = self.root.joinpath(*parts[:count])
            if stem.with_suffix(".py").is_file() or (stem / "__init__.py").is_file():
                home, name = module(self.root, ".".join(parts[:count])), parts[count]
                if name in home.defined:
                    return home, home.defined[name]
                source = home.imports.get(name)
                return home.ours(source) if source != dotted else None  # else its own submodule
        return None

    def is_open(self, annotation):
        """Tell whether a value with this annotation may be upstream's."""
        if annotation is None:
            return True
        return any(
            getattr(node, "id", "") in ("Any", "object") or is_upstream(self.dotted(node))
            for node in ast.walk(annotation)
        )


module = functools.cache(Module)


def is_upstream(dotted):
    return (dotted or "").partition(".")[0] in UPSTREAM


class Scope:
    """One top-level function or class."""

    def __init__(self, home, definition):
        self.home, self.nodes = home, list(ast.walk(definition))
        self.foreign, self.typed = set(), set()
        if isinstance(definition, ast.ClassDef):
            inherits = any(is_upstream(home.dotted(base)) for base in definition.bases)
            (self.foreign if inherits else self.typed).update(("self", "cls"))
            for node in self.nodes:
                if isinstance(node, ast.FunctionDef):
                    self._annotated(f"self.{node.name}", node.returns)
            for node in definition.body:
                if isinstance(node, ast.AnnAssign):
                    self._annotated(f"self.{node.target.id}", node.annotation)
        for node in self.nodes:
            match node:
                case ast.arg():
                    self._annotated(node.arg, node.annotation)
                case ast.AnnAssign():
                    self._annotated(ast.unparse(node.target), node.annotation)
                case ast.Call(func=ast.Name(id="isinstance"), args=[value, kind]):
                    if home.ours(home.dotted(kind)):
                        self.typed.add(ast.unparse(value))
        while self._spread():
            pass

    def _annotated(self, name, annotation):
        (self.foreign if self.home.is_open(annotation) else self.typed).add(name)

    def _spread(self):
        before = len(self.foreign)
        for node in self.nodes:
            match node:
                case ast.Assign(targets=targets, value=value):
                    pass
                case ast.NamedExpr(target=target, value=value):
                    targets = [target]
                case (
                    ast.For(target=target, iter=value)
                    | ast.comprehension(target=target, iter=value)
                ):
                    targets = [target]
                case _:
                    continue
            for target in targets:
                self._assign(target, value)
        return len(self.foreign) > before

    def _assign(self, target, value):
        parts, values = getattr(target, "elts", None), getattr(value, "elts", ())
        if parts is not None:
            pairs = values if len(parts) == len(values) else [value] * len(parts)
            for part, its_value in zip(parts, pairs, strict=True):
                self._assign(part, its_value)
        elif self.is_foreign(value):
            self.foreign.add(ast.unparse(target).lstrip("*"))

    def is_foreign(self, node):
        if isinstance(node, ast.Name | ast.Attribute):
            text = ast.unparse(node)
            if text in self.typed:
                return False
            if text in self.foreign or is_upstream(self.home.dotted(node)):
                return True
            if getattr(node, "attr", "").startswith("_ascend"):
                return False
        if isinstance(node, ast.Call):
            if called := self.home.ours(self.home.dotted(node.func)):
                home, definition = called
                return isinstance(definition, FUNCTIONS) and home.is_open(definition.returns)
            if ast.unparse(node.func) == "getattr" and "_ascend" in ast.unparse(node.args[1]):
                return False
            if isinstance(node.func, ast.Attribute) and self.home.dotted(node.func) is None:
                return self.is_foreign(node.func)  # a method's result does not hold its arguments
            if (self.home.dotted(node.func) or "").startswith(("torch.", "numpy.")):
                return False
        inner = [node.value] if isinstance(node, ast.Subscript) else ast.iter_child_nodes(node)
        return any(map(self.is_foreign, inner))

    def reads(self):
        """Yield each name with its line."""
        called = {node.func for node in self.nodes if isinstance(node, ast.Call)}
        owners = {node.value for node in self.nodes if isinstance(node, ast.Attribute)}
        owners |= {
            node.args[0]
            for node in self.nodes
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr")
        }
        notes = [
            getattr(node, key, None) for node in self.nodes for key in ("annotation", "returns")
        ]
        hints = {inner for note in notes if note for inner in ast.walk(note)}
        for node in self.nodes:
            names = []
            match node:
                case _ if node in hints:
                    pass
                case ast.Name() if node not in owners and is_upstream(self.home.dotted(node)):
                    names = [self.home.dotted(node).rpartition(".")[2]]
                case ast.Attribute(attr=name) if self.is_foreign(node.value):
                    is_library = name in (LIBRARY_METHODS if node in called else LIBRARY_FIELDS)
                    names = [] if is_library or ast.unparse(node) in self.typed else [name]
                case ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                    args=[owner, ast.Constant(value=name), *_],
                ) if self.is_foreign(owner) and name not in LIBRARY_FIELDS:
                    names = [name]
                case ast.Call(args=[owner]) if self.home.dotted(node.func) == "dataclasses.replace":
                    names = [key.arg for key in node.keywords if key.arg and self.is_foreign(owner)]
            yield from ((name, node.lineno) for name in names if not name.startswith("_ascend"))


def auditors_of(code, root):
    """A feature's check.py has tables from `file:function` to the code that audits its calls."""
    feature, _, file = code.module.rpartition(".")
    if (root / feature.replace(".", "/") / "check.py").is_file():
        home = module(root, f"{feature}.check")
        for table in ast.walk(home.defined["CHECKS"]):
            pairs = zip(table.keys, table.values, strict=True) if type(table) is ast.Dict else ()
            for key, value in pairs:
                if getattr(key, "value", None) == f"{file}:{code.path}":
                    yield from filter(None, (home.ours(home.dotted(n)) for n in ast.walk(value)))


def reads_of(code, root=ROOT):
    """Every upstream name that a function of ours, or one that it refers to, reads: name, place."""
    start = module(root, code.module)
    waiting, found = [start.ours(f"{code.module}.{code.path}"), *auditors_of(code, root)], {}
    for home, definition in waiting:
        scope = Scope(home, definition)
        for name, line in scope.reads():
            found.setdefault(name, f"{home.file.relative_to(root)}:{line}")
        for node in scope.nodes:
            other = home.ours(home.dotted(node))
            if other and other not in waiting and FOLLOWED.match(other[0].name):
                waiting.append(other)
    return found


def undeclared(patch, root=ROOT):
    """Names are matched by their last part: the source does not show an object's class."""
    symbols = (*patch.uses, *patch.watches, *(target.symbol for target in patch.targets))
    declared = {symbol.path.rpartition(".")[2] for symbol in symbols}
    reads = {n: at for target in patch.targets for n, at in reads_of(target.code, root).items()}
    return {name: place for name, place in reads.items() if name not in declared}
