"""A registry file's content. docs/adding-a-patch.md describes each key."""

from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet

EFFECTS = {"crash": "fixes a crash", "output": "changes output", "speed": "speed only"}


@dataclass(frozen=True)
class Condition:
    """Where something holds. An empty range or set restricts nothing."""

    vllm: SpecifierSet
    vllm_ascend: SpecifierSet
    device: frozenset[str]
    needs: frozenset[str]
    without: frozenset[str]

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(
            self.vllm & other.vllm,
            self.vllm_ascend & other.vllm_ascend,
            self.device & other.device or self.device or other.device,
            self.needs | other.needs,
            self.without | other.without,
        )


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
    role: str  # step, bookkeeping or traced
    optional: bool


@dataclass(frozen=True)
class Skip:
    when: Condition
    reason: str


@dataclass(frozen=True)
class Patch:
    id: str
    source: Path
    effect: str  # a key of EFFECTS, or empty
    summary: str
    symptom: str
    errors: tuple[str, ...]
    options: tuple[str, ...]
    why: str
    upstream: str
    remove_when: str
    notes: str
    when: Condition
    tested_vllm: SpecifierSet
    tested_vllm_ascend: SpecifierSet
    cann: SpecifierSet
    skips: tuple[Skip, ...]
    unused: tuple[Skip, ...]  # where it applies, but the release never calls it
    # Set on a built-in patch that a site's file may be older than, and that gives way to it.
    since: str
    targets: tuple[Target, ...]
    watches: tuple[Symbol, ...]
    uses: tuple[Symbol, ...]
    restart: str  # why it cannot be switched in a running server, if it cannot
    operation: str | None
    check: Symbol | None

    @property
    def feature(self) -> str:
        """The package that holds its code."""
        return self.targets[0].code.module.rpartition(".")[0]

    @property
    def depends_on_vllm_ascend(self) -> bool:
        """If so, that package's tested range holds for it too."""
        packages = {target.symbol.package for target in self.targets}
        return bool(self.when.vllm_ascend) or "vllm_ascend" in packages

    @property
    def toggle(self) -> str:
        return toggle_of(self.id)


def toggle_of(patch_id: str) -> str:
    return f"ASCEND_PATCH_{patch_id.upper()}"
