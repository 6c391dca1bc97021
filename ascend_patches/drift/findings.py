"""What became of one symbol."""

from dataclasses import dataclass, replace

from ascend_patches.core.registry.records import Symbol, Target
from ascend_patches.core.signatures import parameters_match
from ascend_patches.drift.definitions import Definition, find
from ascend_patches.drift.difference import difference
from ascend_patches.drift.moves import new_home
from ascend_patches.drift.package import Package
from ascend_patches.drift.references import Reference, still_holds
from ascend_patches.drift.shapes import shape_of

ALARMS = ("gone", "moved", "changed")
# The worst first. `present` exists and takes the right parameters, but had nothing to compare with.
STATES = (*ALARMS, "present", "unchanged", "unused", "not examined")


@dataclass(frozen=True)
class Use:
    symbol: Symbol
    kind: str  # target, watch or use
    # The patch's targets of this name that some machine binds on this release.
    targets: tuple[Target, ...]


@dataclass(frozen=True)
class Finding:
    symbol: str
    kind: str  # target, watch or use
    state: str
    detail: str = ""
    compared_with: str | None = None
    place: str | None = None
    moved_to: str | None = None
    signature_changed: bool = False
    diff: tuple[str, ...] = ()


def judge(package: Package, use: Use, reference: Reference | None) -> Finding:
    if use.kind == "use":
        return _judge_shape(package, use, reference)
    label, before = (reference.label, reference.statements) if reference else (None, ())
    gone = Finding(str(use.symbol), use.kind, "gone", compared_with=label)
    named = find(package, use.symbol)
    # A watch has no range of its own, so some of its patch's releases never had it.
    if named is None and reference and not before and use.kind == "watch":
        return replace(gone, state="unused", detail=f"{reference.label} lacks it too")
    found = named or new_home(package, use.symbol, before)
    if found is None:
        lacking = "name" if package.file_of(use.symbol.module) else "module"
        return replace(gone, detail=f"no such {lacking}, and nothing like it elsewhere")
    diff = tuple(difference(before, found.statements)) if reference else ()
    mismatch = _signature_problem(use, found)
    # A patch that rebinds the name may as well rebind one that the module imports.
    is_value = any(target.action == "value" for target in use.targets)
    if named is None or (reference and found.symbol != reference.home and not is_value):
        state, detail = "moved", f"now {found.symbol}" + (", and changed" if diff else "")
    elif diff or mismatch:
        state, detail = "changed", "" if before or not diff else "new in this release"
    elif reference:
        state, detail = "unchanged", ""
    else:
        has_params = found.params and any(target.params is not None for target in use.targets)
        checked = "existence and parameters" if has_params else "existence"
        state, detail = "present", f"checked by {checked} alone"
    return replace(
        gone,
        state=state,
        detail="; ".join(filter(None, (detail, mismatch))),
        place=found.place,
        moved_to=str(found.symbol) if state == "moved" else None,
        signature_changed=bool(mismatch),
        diff=diff,
    )


def _judge_shape(package: Package, use: Use, reference: Reference | None) -> Finding:
    label, before = (reference.label, reference.statements) if reference else (None, ())
    changed = Finding(str(use.symbol), use.kind, "changed", compared_with=label)
    shape = shape_of(package, use.symbol)
    if shape is None:
        if reference and not before:
            return replace(changed, state="unused", detail=f"{label} lacks it too")
        return replace(changed, detail="the patch reads it, and this build has no such name")
    found = replace(changed, place=shape.place)
    if reference is None:
        return replace(found, state="present", detail="checked by existence alone")
    if still_holds(use.symbol, before, shape.facts):
        return replace(found, state="unchanged")
    detail = "the patch reads it, and it is no longer what the patch expects"
    return replace(found, detail=detail, diff=tuple(difference(before, shape.facts)))


def _signature_problem(use: Use, found: Definition) -> str:
    for expected in (target.params for target in use.targets if target.params is not None):
        if found.params is not None and not parameters_match(expected, found.params):
            return (
                f"it takes ({', '.join(found.params)}), but the patch was written for "
                f"({', '.join(expected)})"
            )
    return ""
