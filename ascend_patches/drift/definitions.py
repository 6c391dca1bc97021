"""Looks a symbol up in source text, as the patch layer would in the loaded module."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ascend_patches.core.registry.records import Symbol
from ascend_patches.drift import limits
from ascend_patches.drift.package import Package, module_of
from ascend_patches.drift.structure import BLOCKS, Statement, flatten

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Definition:
    symbol: Symbol
    file: str
    # Every statement that binds the name: overloads, or the branches of an `if`.
    nodes: tuple[ast.stmt, ...]

    @cached_property
    def statements(self) -> tuple[Statement, ...]:
        limits.check_code(self.nodes, self.file)
        return tuple(flatten(self.nodes))

    @property
    def place(self) -> str:
        return f"{self.file}:{self.nodes[0].lineno}"

    @property
    def params(self) -> tuple[str, ...] | None:
        """In the order of `inspect.signature`. None if the source does not show a function."""
        functions = [node for node in self.nodes if isinstance(node, FUNCTIONS)]
        if not functions:
            return None
        args = functions[-1].args
        every = (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg)
        return tuple(arg.arg for arg in every if arg)

    @property
    def imported_from(self) -> Symbol | None:
        node = self.nodes[-1]
        if not isinstance(node, ast.ImportFrom):
            return None
        parents = self.file.split("/")[: -node.level] if node.level else []
        return Symbol(".".join(filter(None, [*parents, node.module])), node.names[0].name)


def find(package: Package, symbol: Symbol) -> Definition | None:
    file = package.file_of(symbol.module)
    if file is None:
        return None
    found = definitions(package, file)
    if symbol.path in found:
        origin = follow(package, found[symbol.path])
        # An imported function is its code. Of a flag or a module, the import is what we rebind.
        return found[symbol.path] if origin.params is None else origin
    # A method is still reached through a module that only imports its class.
    owner, _, rest = symbol.path.partition(".")
    if not rest or owner not in found:
        return None
    origin = follow(package, found[owner])
    return definitions(package, origin.file).get(f"{origin.symbol.path}.{rest}")


def follow(package: Package, definition: Definition) -> Definition:
    """Go through `from x import name`, as far as this package's source shows."""
    seen = {definition.symbol}
    while (source := definition.imported_from) and source not in seen:
        seen.add(source)
        file = package.file_of(source.module)
        origin = definitions(package, file).get(source.path) if file else None
        definition = origin or definition
    return definition


def definitions(package: Package, file: str) -> dict[str, Definition]:
    """Every name that a module or its classes bind, by dotted path."""
    if file not in package.cache:
        package.cache[file] = _definitions(package, file)
    found: dict[str, Definition] = package.cache[file]
    return found


def _definitions(package: Package, file: str) -> dict[str, Definition]:
    nodes: dict[str, list[ast.stmt]] = {}
    try:
        for path, node in _bindings(package.parse(file).body, ""):
            nodes.setdefault(path, []).append(node)
    except RecursionError:
        raise limits.too_deep(f"{file} of {package}") from None
    module = module_of(file)
    return {path: Definition(Symbol(module, path), file, tuple(nodes[path])) for path in nodes}


def _bindings(body: Iterable[ast.stmt], prefix: str) -> Iterator[tuple[str, ast.stmt]]:
    for node in body:
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield prefix + node.name, node
            if isinstance(node, ast.ClassDef):
                yield from _bindings(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                # The other names on the line are not this one's concern.
                alone = type(node)(**{**dict(ast.iter_fields(node)), "names": [alias]})
                name = alias.asname or alias.name.partition(".")[0]
                yield prefix + name, ast.copy_location(alone, node)
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                # A dotted target counts too: `Sampler.forward = other` rebinds the method.
                for part in getattr(target, "elts", [target]):
                    yield prefix + ast.unparse(part), node
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield prefix + ast.unparse(node.target), node
        else:
            for block in BLOCKS:
                yield from _bindings(getattr(node, block, ()), prefix)
