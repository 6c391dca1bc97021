"""Reads small files within stated limits, and writes them whole or not at all."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ascend_patches.errors import LimitError

MAX_BYTES = 4 << 20
MAX_DEPTH = 32


def read(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise LimitError(
            f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Check that it is the "
            "right file."
        )
    return content


def too_deep(path: Path) -> LimitError:
    return LimitError(
        f"{path} nests deeper than the limit of {MAX_DEPTH} levels. Check that it is the "
        "right file."
    )


def read_json(path: Path) -> Any:
    try:
        content = json.loads(read(path))
    except RecursionError:
        raise too_deep(path) from None
    level = [content]
    for _ in range(MAX_DEPTH + 1):
        nested = [node for node in level if isinstance(node, list | dict)]
        if not nested:
            return content
        level = [x for node in nested for x in (node.values() if isinstance(node, dict) else node)]
    raise too_deep(path)


def write_json(path: Path, content: object) -> None:
    """The draft has a name of its own, so it can overwrite no one else's file."""
    descriptor, draft = tempfile.mkstemp(".draft", f"{path.name}.", path.parent)
    try:
        with open(descriptor, "w") as file:
            os.fchmod(descriptor, 0o644)
            file.write(json.dumps(content, indent=2) + "\n")
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
