"""A registry file's content. docs/adding-a-patch.md describes each key."""

from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet


@dataclass(frozen=True)
class Condition:
    """Where something holds. An empty range or set restricts nothing."""

    vllm: SpecifierSet
    vllm_ascend: SpecifierSet
    needs: frozenset[str]
    without: frozenset[str]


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


@dataclass(frozen=True)
class Target:
    symbol: Symbol
    when: Condition
    action: str  # replace, wrap or value
    code: Symbol
    params: tuple[str, ...] | None
    role: str  # step, upkeep or traced
    optional: bool


@dataclass(frozen=True)
class Skip:
    when: Condition
    reason: str


@dataclass(frozen=True)
class Patch:
    id: str
    source: Path
    symptom: str
    why: str
    upstream: str
    remove_when: str
    notes: str
    when: Condition
    tested_vllm: SpecifierSet
    tested_vllm_ascend: SpecifierSet
    cann: SpecifierSet
    skips: tuple[Skip, ...]
    targets: tuple[Target, ...]
    watches: tuple[Symbol, ...]
    operation: str | None
    check: Symbol | None

    @property
    def toggle(self) -> str:
        return f"ASCEND_PATCH_{self.id.upper()}"
