"""Turns a registry file into YAML nodes, unless it is too large to walk."""

from pathlib import Path

import yaml

from ascend_patches.core import files
from ascend_patches.errors import LimitError, PatchError

MAX_NODES = 200_000
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def compose(path: Path) -> yaml.Node:
    try:
        content = files.read(path)
        _check_limits(content, path)
        document: yaml.Node | None = yaml.compose(content, Loader=_LOADER)
    except OSError as error:
        raise PatchError(
            f"cannot read the registry {path}: {error.strerror}. Correct ASCEND_PATCHES_REGISTRY, "
            "and make sure that the file is on every node."
        ) from None
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # libyaml reads ahead, and meets its own limit first
            raise files.too_deep(path) from None
        problem = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise PatchError(
            f"{path} is not valid YAML: {problem}. Save it as UTF-8, use plain spaces (no tabs "
            "or non-breaking ones), and put version ranges in quotes."
        ) from None
    if document is None:
        raise PatchError(f"{path} is empty. A registry needs 'format: 1' and a 'patches' list.")
    return document


def _check_limits(content: bytes, path: Path) -> None:
    """Go by events, since composing recurses. An alias counts as all that it stands for."""
    nodes = 0
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, Loader=_LOADER):
        if isinstance(event, yaml.AliasEvent):
            nodes += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, nodes))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = nodes - before
        else:
            nodes += 1
        if len(unclosed) > files.MAX_DEPTH:
            raise files.too_deep(path)
        if nodes > MAX_NODES:
            raise LimitError(
                f"{path} has more than the limit of {MAX_NODES:,} keys and values, with its "
                "aliases expanded. Use fewer aliases, or split the file."
            )
