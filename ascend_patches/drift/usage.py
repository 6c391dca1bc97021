"""Which of a patch's symbols matter on a release, on whatever device."""

from collections.abc import Mapping
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ascend_patches.core.gates import describe_range
from ascend_patches.core.registry.records import Condition, Patch, Symbol
from ascend_patches.drift.package import TITLES
from ascend_patches.drift.shapes import Read

# The base release of each package that the user gave.
Releases = Mapping[str, Version]


@dataclass(frozen=True)
class Use:
    symbol: Symbol
    kind: str  # target, watch or use
    signatures: tuple[tuple[str, ...], ...] = ()
    # Why the registry does not use the symbol on this release, if it does not.
    unused: str = ""
    # The patch rebinds the name, so it may as well be one that the module imports.
    is_value: bool = False


def symbols_of(patch: Patch) -> dict[Symbol, str]:
    """Each symbol once, with its kind."""
    targets = {target.symbol: "target" for target in patch.targets}
    whole = targets | {symbol: "watch" for symbol in patch.watches if symbol not in targets}
    return whole | {Read(s.module, s.path): "use" for s in patch.uses if s not in whole}


def uses(patch: Patch, package: str, releases: Releases) -> list[Use]:
    known = _known(releases)
    idle = idle_reason(patch, releases)
    found = []
    for symbol, kind in symbols_of(patch).items():
        if symbol.package != package:
            continue
        targets = [target for target in patch.targets if target.symbol == symbol]
        live = [target for target in targets if not _excluded(target.when, known)]
        unused = idle or (_excluded(targets[-1].when, known) if targets and not live else "")
        signatures = tuple(target.params for target in live if target.params is not None)
        is_value = any(target.action == "value" for target in live)
        found.append(Use(symbol, kind, signatures, unused, is_value))
    return found


def idle_reason(patch: Patch, releases: Releases) -> str:
    """Why the patch applies to no machine with these releases, if that is so."""
    known = _known(releases)
    required = [_excluded(target.when, known) for target in patch.targets if not target.optional]
    no_target = required[-1] if all(required) else ""
    return _skip_reason(patch, known) or _excluded(patch.when, known) or no_target


def untested(patch: Patch, releases: Releases) -> str:
    """Name the tested range that would keep the patch from applying, if one would."""
    spans = {"vllm": patch.tested_vllm}
    if patch.depends_on_vllm_ascend:
        spans["vllm_ascend"] = patch.tested_vllm_ascend
    for name, span in spans.items():
        if name in releases and releases[name] not in span and not idle_reason(patch, releases):
            outside = f"is outside the tested range {describe_range(span)}"
            return f"{TITLES[name]} {releases[name]} {outside}"
    return ""


def _known(releases: Releases) -> Releases:
    # vllm-ascend is numbered after the vLLM that it runs on. vLLM also runs without it.
    return releases if "vllm" in releases else {"vllm": releases["vllm_ascend"], **releases}


def _ranges(condition: Condition) -> dict[str, SpecifierSet]:
    spans = {"vllm": condition.vllm, "vllm_ascend": condition.vllm_ascend}
    return {name: span for name, span in spans.items() if span}


def _excluded(condition: Condition, known: Releases) -> str:
    for name, span in _ranges(condition).items():
        if name in known and known[name] not in span:
            return f"is for {TITLES[name]} {describe_range(span)}"
    return "is for vLLM without vllm-ascend" if condition.without & known.keys() else ""


def _skip_reason(patch: Patch, known: Releases) -> str:
    """A skip that depends on the machine leaves the patch in use on some other."""
    for skip in patch.skips:
        certain = _ranges(skip.when).keys() <= known.keys()
        everywhere = not skip.when.needs - known.keys() and not (
            skip.when.without or skip.when.device
        )
        if certain and everywhere and not _excluded(skip.when, known):
            return skip.reason
    return ""
