"""A registry file as YAML: its limits, its plain content, and the line of each mistake."""

from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from ascend_patches.core import files
from ascend_patches.core.registry.fields import Mistake
from ascend_patches.errors import LimitError, PatchError

MAX_NODES = 200_000
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
# By the type of pydantic's error. Any other is about a list.
_PROBLEMS = {
    "missing": "is missing. Add it.",
    "string_type": "must be text. Put it in quotes.",
    "dict_type": "must hold keys and values.",
}
_NO_LIST = "must be a list. Put it in brackets, or start items with '- '."
# The keys and indices that lead from the top of the file to a value.
Place = tuple[str | int, ...]
Record = TypeVar("Record")


class Document:
    def __init__(self, path: Path) -> None:
        self.path, self._root = path, compose(path)
        self.content = self._plain(self._root, ())

    def read(
        self, kind: TypeAdapter[Record], given: Any, place: Place, named: Any = None
    ) -> Record:
        try:
            return kind.validate_python(given, context=named)
        except ValidationError as errors:
            error = errors.errors()[0]
        place, cause = (*place, *error["loc"]), error.get("ctx", {}).get("error")
        if isinstance(cause, Mistake):
            self.fail((*place, *cause.key), str(cause))
        problem = cause or _PROBLEMS.get(error["type"], _NO_LIST)
        if error["type"] == "string_type" and isinstance(place[-1], int):
            problem = "must be a list of names, like [a, b]."
        key = next(step for step in reversed(place) if isinstance(step, str))
        self.fail(place, f"{key!r} {problem}")

    def fail(self, place: Place, problem: str) -> NoReturn:
        """Steps that the file does not have, such as a missing key, are passed over."""
        node = marked = self._root
        entry = f"condition {place[1]}" if place[1:] and place[0] == "conditions" else "top level"
        for depth, step in enumerate(place):
            if isinstance(node, yaml.MappingNode):
                pairs = (pair for n, pair in enumerate(node.value) if step in (n, pair[0].value))
                marked, node = next(pairs, (marked, node))
            elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                marked = node = node.value[step]
                if depth == 1:
                    entry = _title(node) or f"entry {step + 1}"
        raise PatchError(f"{self.path}, line {marked.start_mark.line + 1}, {entry}: {problem}")

    def _plain(self, node: yaml.Node, place: Place) -> Any:
        if len(place) > files.MAX_DEPTH:  # an alias may stand for what holds it
            raise files.too_deep(self.path)
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, (*place, n)) for n, item in enumerate(node.value)]
        mapping = {}
        for n, (key, value) in enumerate(node.value):
            if not isinstance(key, yaml.ScalarNode):
                self.fail((*place, n), "a key must be a name, not a list or a mapping.")
            if key.value in mapping:
                self.fail((*place, n), f"{key.value!r} is given twice. Keep one.")
            mapping[key.value] = self._plain(value, (*place, key.value))
        return mapping


def _title(entry: yaml.Node) -> str:
    pairs = entry.value if isinstance(entry, yaml.MappingNode) else ()
    name = next((value.value for key, value in pairs if key.value == "id"), "")
    return f"patch {name}" if name and isinstance(name, str) else ""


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
