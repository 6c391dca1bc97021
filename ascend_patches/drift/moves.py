"""Looks for where a missing symbol went."""

import ast
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from ascend_patches.core.registry.records import Symbol
from ascend_patches.drift.definitions import Definition, definitions, find
from ascend_patches.drift.package import Package
from ascend_patches.drift.structure import Statement, digests
from ascend_patches.errors import PatchError

# A name that more files define, such as `__init__`, is no clue, and parsing them all is slow.
_COMMON = 60
# The share of statements in common that tells a move from a namesake, and a rename from chance.
_RELATED = 0.3
_ALIKE = 0.6
# Shorter bodies are alike by chance.
_DISTINCTIVE = 3


def new_home(package: Package, symbol: Symbol, before: Sequence[Statement]) -> Definition | None:
    """Find the same name elsewhere, the method in a base class, or the body under a new name."""
    owner, _, name = symbol.path.rpartition(".")
    inherited = {f"{base}.{name}" for base in _bases(package, Symbol(symbol.module, owner))}
    body = digests(before[1:])
    ranked = []
    for found in _candidates(package, symbol):
        path = found.symbol.path
        if found.params is None and path != symbol.path:
            continue
        likeness = SequenceMatcher(None, body, digests(found.statements[1:]), False).ratio()
        related = (
            not before or likeness >= _RELATED or found.statements[0].digest == before[0].digest
        )
        named = path in inherited or (path == symbol.path and related)
        if named or (len(body) >= _DISTINCTIVE and likeness >= _ALIKE):
            ranked.append(((named, likeness), found))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _bases(package: Package, symbol: Symbol) -> Iterator[str]:
    owner = find(package, symbol)
    for node in owner.nodes if owner else ():
        if isinstance(node, ast.ClassDef):
            yield from (ast.unparse(base).rpartition(".")[2] for base in node.bases)


def _candidates(package: Package, symbol: Symbol) -> Iterator[Definition]:
    owner = symbol.path.rpartition(".")[0]
    files = {package.file_of(symbol.module) or ""}
    for name in {*symbol.path.split("."), *_bases(package, Symbol(symbol.module, owner))}:
        word = re.escape(name)
        defines = re.compile(rf"(?:def|class) +{word}\b|^{word} *[:=]".encode(), re.MULTILINE)
        texts = package.texts.items()
        holders = [file for file, text in texts if name.encode() in text and defines.search(text)]
        files.update(holders if len(holders) <= _COMMON else ())
    for file in sorted(filter(None, files)):
        try:
            found = definitions(package, file).values()
        except PatchError:
            continue  # no patch relies on this file
        yield from (one for one in found if not one.imported_from and one.symbol != symbol)
