"""How much `drift` reads. docs/upgrading.md sets each limit beside the largest real release."""

import ast
from collections.abc import Iterable

from ascend_patches.errors import LimitError

SOURCE_FILES = (".py", "METADATA", "PKG-INFO")
MAX_DOWNLOAD = 4 << 30
# An sdist is one stream, so its other files must be unpacked too. A wheel's are never read.
MAX_SDIST = 1 << 30
MAX_INDEX = 32 << 20
MAX_SOURCE = 256 << 20
MAX_FILE = 4 << 20
MAX_ENTRIES = 100_000
MAX_FOLDER_DEPTH = 64
# Well inside Python's own limit on recursion, at the four frames a level that ast.unparse takes.
MAX_CODE_DEPTH = 150
MAX_STATEMENTS = 10_000


def refusal(subject: object, limit: int, what: str) -> LimitError:
    return LimitError(
        f"{subject} passes the limit of {limit:,} {what}. No release of vLLM or vllm-ascend "
        "comes near it: check that this is the right file or folder."
    )


def too_large(subject: object, limit: int, what: str) -> LimitError:
    return refusal(subject, limit >> 20, f"MiB {what}")


def too_deep(file: str) -> LimitError:
    return refusal(file, MAX_CODE_DEPTH, "levels of nested code")


def check_listing(origin: object, entries: Iterable[tuple[str, int]]) -> None:
    """Judge an archive or a folder by its names and sizes, before any of it is read."""
    source = 0
    for count, (name, size) in enumerate(entries, 1):
        if count > MAX_ENTRIES:
            raise refusal(origin, MAX_ENTRIES, "files and folders")
        if name.count("/") > MAX_FOLDER_DEPTH:
            raise refusal(origin, MAX_FOLDER_DEPTH, "nested folders")
        if name.endswith(SOURCE_FILES):
            if size > MAX_FILE:
                raise too_large(f"{name} in {origin}", MAX_FILE, "for one source file")
            if (source := source + size) > MAX_SOURCE:
                raise too_large(origin, MAX_SOURCE, "of Python source")


def check_code(nodes: Iterable[ast.AST], file: str) -> None:
    level, statements = list(nodes), 0
    for _ in range(MAX_CODE_DEPTH):
        statements += sum(isinstance(node, ast.stmt) for node in level)
        if statements > MAX_STATEMENTS:
            raise refusal(file, MAX_STATEMENTS, "statements in one definition")
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return
    raise too_deep(file)
