"""Reduces code to a flat list of statements, hashed by their syntax alone."""

import ast
import copy
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# The fields that hold nested statements, and the line that introduces each.
BLOCKS = {"body": "", "handlers": "", "cases": "", "orelse": "else:", "finalbody": "finally:"}
_SPELLING = ("ctx", "kind", "type_comment")


@dataclass(frozen=True)
class Statement:
    """A simple statement, or the head of a compound one. A pinned one has only its digest."""

    digest: str
    text: str = ""


def flatten(nodes: Iterable[ast.AST], depth: int = 0) -> Iterator[Statement]:
    for node in nodes:
        if _is_docstring(node):
            continue
        head = copy.copy(node)
        blocks = {name: getattr(node, name) for name in BLOCKS if hasattr(node, name)}
        for name in blocks:
            setattr(head, name, [])
        yield statement(depth, _canonical(head), ast.unparse(head).strip())
        for name, block in blocks.items():
            if block and BLOCKS[name]:
                yield statement(depth, name, BLOCKS[name])
            yield from flatten(block, depth if name == "handlers" else depth + 1)


def digests(statements: Iterable[Statement]) -> list[str]:
    return [statement.digest for statement in statements]


def statement(depth: int, form: str, text: str) -> Statement:
    # Depth counts: moving a statement out of an `if` changes what the code does.
    digest = hashlib.sha256(f"{depth} {form}".encode()).hexdigest()[:6]
    return Statement(digest, "\n".join("    " * depth + line for line in text.splitlines()))


def _is_docstring(node: ast.AST) -> bool:
    value = node.value if isinstance(node, ast.Expr) else None
    return isinstance(value, ast.Constant) and isinstance(value.value, str)


def _canonical(value: object) -> str:
    """Like `ast.dump`, but the same on every Python."""
    if isinstance(value, list):
        return f"[{','.join(map(_canonical, value))}]"
    if not isinstance(value, ast.AST):
        return ascii(value)
    if isinstance(value, ast.JoinedStr):
        # Python 3.12 splits an f-string's literal text in other places, and adds empty pieces.
        pieces = (
            ascii([*map(ord, str(part.value))])[1:-1]
            if isinstance(part, ast.Constant)
            else _canonical(part)
            for part in value.values
        )
        return f"f({', '.join(filter(None, pieces))})"
    # A newer Python adds fields, which older syntax leaves empty.
    fields = (
        f"{name}={_canonical(field)}"
        for name, field in sorted(ast.iter_fields(value))
        if name not in _SPELLING and field is not None and field != []
    )
    return f"{type(value).__name__}({','.join(fields)})"
