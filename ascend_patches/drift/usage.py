"""Which of a patch's symbols matter on a release, on whatever device."""

from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ascend_patches.core.gates import describe_range
from ascend_patches.core.registry.records import Condition, Patch, Symbol
from ascend_patches.drift.package import TITLES


@dataclass(frozen=True)
class Use:
    symbol: Symbol
    kind: str  # target or watch
    signatures: tuple[tuple[str, ...], ...] = ()
    # Why the registry does not use the symbol on this release, if it does not.
    unused: str = ""
    # The patch rebinds the name, so it may as well be one that the module imports.
    is_value: bool = False


def symbols_of(patch: Patch) -> dict[Symbol, str]:
    """Each symbol once, with its kind."""
    targets = {target.symbol: "target" for target in patch.targets}
    return targets | {symbol: "watch" for symbol in patch.watches if symbol not in targets}


def uses(patch: Patch, package: str, release: Version) -> list[Use]:
    # vllm-ascend is numbered after the vLLM that it runs on. vLLM also runs without it.
    known = dict.fromkeys(("vllm", package), release)
    idle = _skip_reason(patch, known) or _out_of_range(patch.when, known)
    found = []
    for symbol, kind in symbols_of(patch).items():
        if symbol.package != package:
            continue
        targets = [target for target in patch.targets if target.symbol == symbol]
        live = [target for target in targets if not _out_of_range(target.when, known)]
        unused = idle or (_out_of_range(targets[-1].when, known) if targets and not live else "")
        signatures = tuple(target.params for target in live if target.params is not None)
        is_value = any(target.action == "value" for target in live)
        found.append(Use(symbol, kind, signatures, unused, is_value))
    return found


def _ranges(condition: Condition) -> dict[str, SpecifierSet]:
    spans = {"vllm": condition.vllm, "vllm_ascend": condition.vllm_ascend}
    return {name: span for name, span in spans.items() if span}


def _out_of_range(condition: Condition, known: dict[str, Version]) -> str:
    for name, span in _ranges(condition).items():
        if name in known and known[name] not in span:
            return f"is for {TITLES[name]} {describe_range(span)}"
    return ""


def _skip_reason(patch: Patch, known: dict[str, Version]) -> str:
    """A skip that depends on the machine leaves the patch in use on some other."""
    for skip in patch.skips:
        certain = _ranges(skip.when).keys() <= known.keys()
        everywhere = not skip.when.needs - known.keys() and not (
            skip.when.without or skip.when.device
        )
        if certain and everywhere and not _out_of_range(skip.when, known):
            return skip.reason
    return ""
