"""Typed access to one YAML mapping, with errors that say where the mistake is."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NoReturn

import yaml
from packaging.specifiers import Specifier, SpecifierSet
from packaging.version import Version

from ascend_patches.core.registry.records import Symbol
from ascend_patches.errors import PatchError, suggest

_DOTTED = r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*"
BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on", "y", "t"), True),
    **dict.fromkeys(("0", "false", "no", "off", "n", "f"), False),
}


def _of_base_release(clause: Specifier) -> str:
    """Gates see 0.26.0rc1 as 0.26.0, so `==0.26.0rc1` would match nothing as it stands."""
    if clause.version.endswith("*"):
        return str(clause)
    return f"{clause.operator}{Version(clause.version).base_version}"


class Fields:
    """Works on YAML's nodes, which keep line numbers and never turn `0.30` into a float."""

    def __init__(
        self, node: yaml.Node, path: Path, entry: str, keys: Collection[str] | None
    ) -> None:
        self.path, self.entry, self._node = path, entry, node
        self._values: dict[str, yaml.Node] = {}
        if not isinstance(node, yaml.MappingNode):
            example = next(iter(keys)) if keys else "patches"
            self.fail(f"expected keys and values, such as '{example}: ...'.")
        for key, value in node.value:
            if key.value == "id" and isinstance(value.value, str) and value.value:
                self.entry = f"patch {value.value}"
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                self._fail_at(key, "a key must be a name, not a list or a mapping.")
            name = key.value
            if keys is not None and name not in keys:
                self._fail_at(key, f"unknown key {name!r}. {suggest(name, keys)}")
            if name in self._values:
                self._fail_at(key, f"{name!r} is given twice. Keep one.")
            self._values[name] = value

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def fail(self, problem: str, key: str = "") -> NoReturn:
        self._fail_at(self._values.get(key, self._node), problem)

    def _fail_at(self, node: yaml.Node, problem: str) -> NoReturn:
        raise PatchError(f"{self.path}, line {node.start_mark.line + 1}, {self.entry}: {problem}")

    def text(self, key: str, default: str | None = None) -> str:
        node = self._values.get(key)
        if node is not None and not isinstance(node, yaml.ScalarNode):
            self.fail(f"{key!r} must be text. Put it in quotes.", key)
        value = " ".join(node.value.split()) if node else ""
        if value:
            return value
        if default is None:
            self.fail(f"{key!r} is missing. Add it.", key)
        return default

    def choice(self, key: str, choices: Collection[str], default: str) -> str:
        value = self.text(key, default).lower()
        if value not in choices:
            self.fail(f"{key!r} cannot be {value!r}. {suggest(value, choices)}", key)
        return value

    def flag(self, key: str) -> bool:
        return BOOLEANS[self.choice(key, BOOLEANS, "false")]

    def versions(self, key: str) -> SpecifierSet:
        text = self.text(key, "")
        try:
            return SpecifierSet(",".join(map(_of_base_release, SpecifierSet(text))))
        except ValueError:
            self.fail(f'{text!r} is no version range. Write one like ">=0.23,<0.27".', key)

    def symbol(self, key: str, text: str | None = None) -> Symbol:
        text = self.text(key) if text is None else text
        if not re.fullmatch(f"{_DOTTED}:{_DOTTED}", text):
            self.fail(f"{key!r} must look like package.module:Class.name, not {text!r}.", key)
        return Symbol(*text.split(":"))

    def symbols(self, key: str) -> tuple[Symbol, ...]:
        """`module:Class.{a, b}` is two. A list inside the list, such as an alias, is its items."""
        found: list[Symbol] = []
        for item in self._items(key):
            for node in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                if not isinstance(node, yaml.ScalarNode):
                    self.fail(f"{key!r} must be a list of names, each on a line after '- '.", key)
                short = re.fullmatch(r"([^{]*)\{(.*)\}", node.value.strip())
                start, ends = (short[1], short[2].split(",")) if short else ("", [node.value])
                found += (self.symbol(key, start + end.strip()) for end in ends)
        return tuple(found)

    def words(self, key: str, known: Collection[str] | None = None) -> tuple[str, ...]:
        nodes = self._items(key)
        if not all(isinstance(node, yaml.ScalarNode) for node in nodes):
            self.fail(f"{key!r} must be a list of names, like [a, b].", key)
        words = tuple(node.value.strip() for node in nodes)
        return words if known is None else tuple(self._one_of(key, w, known) for w in words)

    def _one_of(self, key: str, word: str, known: Collection[str]) -> str:
        if word not in known:
            hint = suggest(word, known) if known else "Define it under 'conditions'."
            self.fail(f"{key!r} cannot hold {word!r}. {hint}", key)
        return word

    def child(self, key: str, keys: Collection[str] | None, label: str = "") -> "Fields":
        empty = yaml.MappingNode("", [], self._node.start_mark)
        return Fields(self._values.get(key, empty), self.path, label or self.entry, keys)

    def children(self, key: str, keys: Collection[str], label: str = "") -> Iterator["Fields"]:
        for number, node in enumerate(self._items(key), 1):
            yield Fields(node, self.path, f"{label} {number}" if label else self.entry, keys)

    def names_or_children(
        self, key: str, names: Collection[str], keys: Collection[str]
    ) -> Iterator["str | Fields"]:
        for node in self._items(key):
            if isinstance(node, yaml.ScalarNode):
                yield self._one_of(key, node.value, names)
            else:
                yield Fields(node, self.path, self.entry, keys)

    def _items(self, key: str) -> list[yaml.Node]:
        node = self._values.get(key)
        if node is not None and not isinstance(node, yaml.SequenceNode):
            self.fail(f"{key!r} must be a list. Put it in brackets, or start items with '- '.", key)
        return list(node.value) if node else []
