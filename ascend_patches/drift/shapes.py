"""Reduces a name that a patch reads to the few facts that the patch can rely on.

A function's body, and the rest of an attribute's class, are not among them.
"""

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from ascend_patches.core.registry.records import Symbol
from ascend_patches.drift import limits
from ascend_patches.drift.definitions import FUNCTIONS, Definition, definitions, follow
from ascend_patches.drift.package import Package
from ascend_patches.drift.structure import BLOCKS, Statement, statement

_CONSTRUCTORS = ("__init__", "__post_init__")
_ARRAYS = {"torch": "a tensor", "np": "an array"}
_MAX_ANCESTORS = 100


@dataclass(frozen=True)
class Shape:
    place: str
    facts: tuple[Statement, ...]


@dataclass(frozen=True)
class _Binding:
    node: ast.stmt
    # Made in another method than the constructor, so a new object may lack it.
    is_late: bool = False


def shape_of(package: Package, symbol: Symbol) -> Shape | None:
    owner, _, name = symbol.path.rpartition(".")
    if owner:
        return _member(package, _resolve(package, Symbol(symbol.module, owner)), name)
    if found := _resolve(package, symbol):
        if isinstance(found.nodes[-1], ast.ClassDef):
            return _shape(found.file, found.nodes[-1], ["is a class", *_built_by(package, found)])
        return _described(found.file, [_Binding(node) for node in found.nodes])
    # A module's `__getattr__` may supply a name that it only annotates.
    file = package.file_of(symbol.module)
    declared = _bound(package.parse(file).body).get(name) if file else None
    return _described(file, declared) if file and declared else None


def _resolve(package: Package, symbol: Symbol) -> Definition | None:
    file = package.file_of(symbol.module)
    found = definitions(package, file).get(symbol.path) if file else None
    return follow(package, found) if found else None


def _lineage(package: Package, owner: Definition | None) -> Iterator[tuple[str, ast.ClassDef]]:
    """A class, then its bases, as far as this package's source shows."""
    waiting = [owner]
    for found in islice(waiting, _MAX_ANCESTORS):
        if found and isinstance(node := found.nodes[-1], ast.ClassDef):
            yield found.file, node
            for base in node.bases:
                plain = base.value if isinstance(base, ast.Subscript) else base
                if isinstance(plain, ast.Name):
                    waiting.append(_resolve(package, Symbol(found.symbol.module, plain.id)))


def _member(package: Package, owner: Definition | None, name: str) -> Shape | None:
    late = None
    for file, node in _lineage(package, owner):
        if node not in package.cache:
            package.cache[node] = _members(node)
        if bindings := package.cache[node].get(name):
            if not all(binding.is_late for binding in bindings):
                return _described(file, bindings)
            late = late or _described(file, bindings)
    return late


def _members(owner: ast.ClassDef) -> dict[str, list[_Binding]]:
    members = _bound(owner.body)
    for method in _statements(owner.body):
        if isinstance(method, FUNCTIONS):
            for node in _statements(method.body):
                for target in _targets(node):
                    match target:
                        case ast.Attribute(value=ast.Name(id="self"), attr=name):
                            binding = _Binding(node, method.name not in _CONSTRUCTORS)
                            members.setdefault(name, []).append(binding)
    return members


def _bound(body: Iterable[ast.stmt]) -> dict[str, list[_Binding]]:
    bound: dict[str, list[_Binding]] = {}
    for node in _statements(body):
        names = [target.id for target in _targets(node) if isinstance(target, ast.Name)]
        for name in [node.name] if isinstance(node, (*FUNCTIONS, ast.ClassDef)) else names:
            bound.setdefault(name, []).append(_Binding(node))
    return bound


def _statements(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Those of one scope, in order, whatever `if` or `with` they are under."""
    waiting = [*body][::-1]
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            waiting += [inner for block in BLOCKS for inner in getattr(node, block, ())][::-1]


def _targets(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.Assign):
        return [part for target in node.targets for part in getattr(target, "elts", [target])]
    return [node.target] if isinstance(node, ast.AnnAssign) else []


def _described(file: str, bindings: Sequence[_Binding]) -> Shape:
    early = [binding.node for binding in bindings if not binding.is_late]
    node = early[0] if early else bindings[0].node
    limits.check_code([node], file)
    if isinstance(node, FUNCTIONS) and not _is_property(node):
        last = [overload for overload in early if isinstance(overload, FUNCTIONS)][-1]
        return _shape(file, last, ["is a function", *_parameters(last.args)])
    return _shape(file, node, ["is a value", *["is always set"] * bool(early), *_contents(node)])


def _shape(file: str, node: ast.stmt, facts: Iterable[str]) -> Shape:
    return Shape(f"{file}:{node.lineno}", tuple(statement(0, fact, fact) for fact in facts))


def _is_property(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    return any(ast.unparse(mark).endswith("property") for mark in function.decorator_list)


def _parameters(args: ast.arguments) -> Iterator[str]:
    positional = [arg.arg for arg in (*args.posonlyargs, *args.args)]
    count = len(positional) - len(args.defaults)
    by_name = list(zip(args.kwonlyargs, args.kw_defaults, strict=True))
    required = [*positional[:count], *(f"{arg.arg}=" for arg, value in by_name if not value)]
    yield f"needs ({', '.join(required)})"
    # One fact each, so that a further option alarms nobody.
    yield from (f"takes {name}" for name in positional[count:])
    yield from (f"takes {arg.arg}" for arg, value in by_name if value)


def _built_by(package: Package, owner: Definition) -> Iterator[str]:
    fields: dict[str, bool] = {}
    for _, node in _lineage(package, owner):
        for member in node.body:
            if isinstance(member, FUNCTIONS) and member.name == "__init__":
                yield from _parameters(member.args)
                return
        own = (member for member in node.body if isinstance(member, ast.AnnAssign))
        fields = {getattr(field.target, "id", ""): bool(field.value) for field in own} | fields
    yield f"needs ({', '.join(name for name, has_default in fields.items() if not has_default)})"
    yield from (f"takes {name}" for name, has_default in fields.items() if has_default)


def _contents(node: ast.stmt) -> Iterator[str]:
    """What the first value is made by or, failing that, what its annotation says."""
    value = getattr(node, "value", None)
    maker = ast.unparse(value.func).split(".") if isinstance(value, ast.Call) else [""]
    if maker[0] in _ARRAYS:
        yield f"holds {_ARRAYS[maker[0]]}"
    elif maker[-1][:1].isupper() and maker[-1] != "Field":
        yield f"holds {maker[-1]}"
    elif annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
        yield f"holds {ast.unparse(annotation)}"
