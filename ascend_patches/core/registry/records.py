"""A registry file's content. docs/adding-a-patch.md describes each key.

A record's field is a key of the file, and its type tells pydantic how to read it.
"""

import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

from packaging.specifiers import SpecifierSet
from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    ValidateAs,
    ValidationInfo,
    model_validator,
)

from ascend_patches.core.profiles import CAPABILITIES, PROFILES, UNKNOWN_ASCEND
from ascend_patches.core.registry.fields import (
    BOOLEANS,
    Mistake,
    Name,
    Range,
    RequiredText,
    Text,
    Word,
    one_of,
    version_range,
)
from ascend_patches.errors import suggest

EFFECTS = {"crash": "fixes a crash", "output": "changes output", "speed": "speed only"}
_ACTIONS = ("replace", "wrap", "value")
_ANY = SpecifierSet()
_DOTTED = r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*"
# What users' files may hold, and today's word for it. None is as if the key were left out.
_RELEASED_SPELLINGS: dict[tuple[str, str], str | None] = {
    ("role", "upkeep"): "bookkeeping",
    **{("effect", words): effect for effect, words in EFFECTS.items()},
    **{(key, ""): None for key in ("role", "optional", "operation", "reason")},
}
# The fields that are not one key of their own name.
_KEYS_OF = {
    "when": ("vllm", "vllm_ascend", "device", "needs", "without", "when"),
    "symbol": ("target",),
    "code": _ACTIONS,
    **dict.fromkeys(("action", "source", "tested_vllm", "tested_vllm_ascend", "displaces"), ()),
    "skips": ("skip",),
}


class _Record:
    @model_validator(mode="before")
    @classmethod
    def _from_file(cls: Any, given: Any) -> dict[str, Any]:
        known = [key for one in fields(cls) for key in _KEYS_OF.get(one.name, [one.name])]
        if not isinstance(given, dict):
            raise Mistake(f"expected keys and values, such as '{known[0]}: ...'.")
        read = {}
        for key, value in given.items():
            if key not in known:
                raise Mistake(f"unknown key {key!r}. {suggest(key, known)}", key)
            if isinstance(value, str):
                value = _RELEASED_SPELLINGS.get((key, " ".join(value.lower().split())), value)
            if value is not None:
                read[key] = value
        return {**read, "condition": read, **cls._derived(read)}

    @staticmethod
    def _derived(given: dict[str, Any]) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class Symbol:
    """`module:Class.name`, or `module:name`."""

    module: str
    path: str

    def __str__(self) -> str:
        return f"{self.module}:{self.path}"

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def _symbol(text: str) -> Symbol:
    if not re.fullmatch(f"{_DOTTED}:{_DOTTED}", text):
        raise ValueError(f"must look like package.module:Class.name, not {text!r}.")
    return Symbol(*text.split(":"))


def _symbols(items: list[Any]) -> tuple[Symbol, ...]:
    """`module:Class.{a, b}` is two. A list inside the list, such as an alias, is its items."""
    found: list[Symbol] = []
    for text in (text for item in items for text in (item if isinstance(item, list) else [item])):
        if not isinstance(text, str):
            raise ValueError("must be a list of names, each on a line after '- '.")
        short = re.fullmatch(r"([^{]*)\{(.*)\}", text.strip())
        start, ends = (short[1], short[2].split(",")) if short else ("", [text])
        found += (_symbol(start + end.strip()) for end in ends)
    return tuple(found)


def _named(name: Any, info: ValidationInfo) -> Any:
    """The file's conditions so far are pydantic's context."""
    named = info.context or {}
    if isinstance(name, str) and name not in named:
        hint = suggest(name, named) if named else "Define it under 'conditions'."
        raise ValueError(f"cannot hold {name!r}. {hint}")
    return named[name] if isinstance(name, str) else name


def _id(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", text):
        raise ValueError("names a variable, so it takes only a-z, 0-9 and '_'.")
    return text


_Symbol = Annotated[Symbol, ValidateAs(RequiredText, _symbol)]
_Symbols = Annotated[tuple[Symbol, ...], ValidateAs(list[Any], _symbols)]
_Capabilities = frozenset[Annotated[Name, one_of(CAPABILITIES)]]
_Flag = Annotated[bool, ValidateAs(Annotated[Word, one_of(BOOLEANS)], BOOLEANS.get)]


@dataclass(frozen=True)
class Condition:
    """Where something holds. An empty range or set restricts nothing."""

    vllm: Range = _ANY
    vllm_ascend: Range = _ANY
    device: frozenset[Annotated[Name, one_of([*PROFILES, UNKNOWN_ASCEND.name])]] = frozenset()
    needs: _Capabilities = frozenset()
    without: _Capabilities = frozenset()
    # Named conditions. They are merged into the other fields as the file is read.
    when: tuple[Annotated[Any, ValidateAs(Name, str), AfterValidator(_named)], ...] = ()

    @model_validator(mode="after")
    def _merge(self) -> "Condition":
        merged = self
        for other in (named.when for named in self.when):
            if merged.device and other.device and not merged.device & other.device:
                raise Mistake("no device meets all of these conditions. Remove one.", "when")
            merged &= other
        return merged

    def __and__(self, other: "Condition") -> "Condition":
        # SpecifierSet's own `&` keeps repeats, which conditions that name each other would double.
        return Condition(
            version_range(f"{self.vllm},{other.vllm}"),
            version_range(f"{self.vllm_ascend},{other.vllm_ascend}"),
            self.device & other.device or self.device or other.device,
            self.needs | other.needs,
            self.without | other.without,
        )


_When = Annotated[Condition, Field(validation_alias="condition")]


@dataclass(frozen=True, kw_only=True)
class Target(_Record):
    symbol: Annotated[_Symbol, Field(validation_alias="target")]
    when: _When
    action: str  # replace, wrap or value
    code: Annotated[_Symbol, Field(validation_alias=AliasChoices(*_ACTIONS))]
    params: tuple[Name, ...] | None = None
    role: Annotated[Word, one_of(("step", "bookkeeping", "traced"))] = "step"
    optional: _Flag = False
    uses: _Symbols = field(default=(), compare=False)

    @staticmethod
    def _derived(given: dict[str, Any]) -> dict[str, Any]:
        actions = [action for action in _ACTIONS if action in given]
        if len(actions) != 1:
            raise Mistake("a target takes exactly one of 'replace', 'wrap' and 'value'.")
        if actions != ["value"] and "params" not in given:
            raise Mistake("'params' is missing. List the target's parameters, self included.")
        return {"action": actions[0]}


def _some_required(targets: tuple[Target, ...]) -> tuple[Target, ...]:
    if all(target.optional for target in targets):
        raise ValueError("needs at least one target that is not optional.")
    return targets


@dataclass(frozen=True, kw_only=True)
class Skip(_Record):
    reason: Text
    when: _When


_Skips = tuple[Annotated[Skip, BeforeValidator(_named)], ...]


@dataclass(frozen=True, kw_only=True)
class Patch(_Record):
    id: Annotated[RequiredText, AfterValidator(_id)]
    effect: Annotated[Word, one_of(EFFECTS)] = ""
    summary: Text = ""
    symptom: RequiredText
    errors: tuple[Name, ...] = ()
    why: RequiredText
    upstream: Text = ""
    remove_when: Text = ""
    notes: Text = ""
    when: _When
    cann: Range = _ANY
    skips: Annotated[_Skips, Field(validation_alias="skip")] = ()
    unused: _Skips = ()  # where it applies, but the release never calls it
    # Set on a built-in patch that a site's file may be older than, and that gives way to it.
    since: Annotated[str, ValidateAs(Any, str)] = ""
    after: tuple[Name, ...] = ()  # the patches that it wraps, where they share a target
    options: tuple[Name, ...] = ()  # the fields of SamplingParams whose requests need it
    targets: Annotated[tuple[Target, ...], AfterValidator(_some_required)]
    watches: _Symbols = ()
    uses: _Symbols = ()
    restart: Text = ""  # why it cannot be switched in a running server, if it cannot
    operation: Text | None = None
    check: _Symbol | None = None
    source: Path = Path()
    tested_vllm: Range = _ANY
    tested_vllm_ascend: Range = _ANY
    displaces: bool = False  # it is a site's, and has taken the id of a built-in patch

    @property
    def feature(self) -> str:
        """The package that holds its code."""
        return self.targets[0].code.module.rpartition(".")[0]

    @property
    def toggle(self) -> str:
        return toggle_of(self.id)


@dataclass(frozen=True)
class Tested(_Record):
    vllm: Range = _ANY
    vllm_ascend: Range = _ANY


@dataclass(frozen=True)
class File(_Record):
    """The conditions and the entries are read one by one, since each may name those before it."""

    patches: list[Any]
    format: Text = ""
    tested: Tested = Tested()
    conditions: dict[str, Any] = field(default_factory=dict)
    services: list[Any] = field(default_factory=list)


def toggle_of(patch_id: str) -> str:
    return f"ASCEND_PATCH_{patch_id.upper()}"
