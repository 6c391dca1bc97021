"""`ascend-patches explain ID`."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ascend_patches.cli import machine
from ascend_patches.cli.output import Report, table
from ascend_patches.core.gates import describe_range, targets_of
from ascend_patches.core.registry.records import Patch, Symbol, Target
from ascend_patches.diagnosis.patterns import Patterns
from ascend_patches.errors import PatchError
from ascend_patches.patching import process

_OPPOSITE = {">=": "<", "<": ">="}

SUMMARY = "Say what a patch fixes, what it rebinds, and when it can go."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="+", metavar="ID")
    machine.add_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    _refuse_error_text(" ".join(args.id))
    patch = machine.patch_named(args.id[0])
    facts, records = machine.states(args)
    record = next(record for record in records if record.id == patch.id)
    targets = targets_of(patch, facts) or patch.targets
    active = {record.id for record in records if record.state in ("applied", "pending")}
    layers = [
        (other.id, target)
        for other in process.manager().patches
        if other.id in active or other is patch
        for target in (targets if other is patch else targets_of(other, facts))
    ]
    chains = {str(target.symbol): _chain(target.symbol, layers) for target in targets}
    data: dict[str, Any] = {
        "id": patch.id,
        "state": record.state,
        "reason": record.reason,
        "symptom": patch.symptom,
        "errors": list(patch.errors),
        "options": list(patch.options),
        "why": patch.why,
        "notes": patch.notes,
        "upstream": patch.upstream,
        "remove_when": patch.remove_when,
        "toggle": patch.toggle,
        "vllm": describe_range(_tightest(_releases(patch, "vllm") & patch.tested_vllm)),
        "vllm_ascend": describe_range(_tightest(_releases(patch, "vllm_ascend"))),
        "cann": describe_range(patch.cann),
        "device": sorted(patch.when.device),
        "needs": sorted(patch.when.needs),
        "without": sorted(patch.when.without),
        "targets": list(chains),
        "after": list(patch.after),
        "uses": list(map(str, patch.uses)),
        "registry": str(patch.source),
    }
    shown = [line for name, ids in chains.items() for line in (name, f"  {' > '.join(ids)}")]
    rows = [
        (key.replace("_", " ") if index == 0 else "", line)
        for key, value in (data | {"targets": shown}).items()
        if value and key != "id"
        for index, line in enumerate(value if isinstance(value, list) else [value])
    ]
    return Report(data | {"chains": chains}, table(("patch", patch.id), rows))


def _chain(symbol: Symbol, layers: Sequence[tuple[str, Target]]) -> list[str]:
    """Whom a call passes, from the outermost. A hook that patches share runs once."""
    sharers: dict[Symbol, list[str]] = {}
    for patch_id, target in sorted(layers, key=lambda layer: layer[1].action == "wrap"):
        if target.symbol == symbol:
            sharers.setdefault(target.code, []).append(patch_id)
    return list(dict.fromkeys(" + ".join(dict.fromkeys(ids)) for ids in reversed(sharers.values())))


def _releases(patch: Patch, package: str) -> SpecifierSet:
    """The patch's own range, less the ends that it skips on every machine."""
    span: SpecifierSet = getattr(patch.when, package)
    for skip in patch.skips:
        stated = [name for name, value in vars(skip.when).items() if value]
        clauses = list(getattr(skip.when, package))
        if stated == [package] and len(clauses) == 1 and clauses[0].operator in _OPPOSITE:
            span &= f"{_OPPOSITE[clauses[0].operator]}{clauses[0].version}"
    return span


def _refuse_error_text(text: str) -> None:
    patches = process.manager().patches
    ids, words = {patch.id for patch in patches}, text.lower().split()
    if ids.issuperset(words):
        if len(words) != 1:
            raise PatchError("explain takes one patch's id. `ascend-patches status` lists them.")
        return
    patterns = Patterns(patches)
    if patterns.texts_in(text) or re.search(r"\w\W+\w|Error|_kernel$", text.replace("-", "_")):
        named = dict.fromkeys(one.patch_id for one in patterns.begun(patterns.texts_in(text)))
        hint = f" It resembles an error of {', '.join(named)}." if named else ""
        raise PatchError(
            f"explain takes a patch's id, and this looks like an error's text or a log.{hint} To "
            "find the cure, run `ascend-patches diagnose FILE` on the server's log, or pipe the "
            "text into `ascend-patches diagnose -`."
        )


def _tightest(span: SpecifierSet) -> SpecifierSet:
    """Keep one lower and one upper bound, of those that the entry and its file give."""
    kept = [clause for clause in span if clause.operator not in (">=", "<")]
    for operator, pick in ((">=", max), ("<", min)):
        if bounds := [clause for clause in span if clause.operator == operator]:
            kept.append(pick(bounds, key=lambda clause: Version(clause.version)))
    return SpecifierSet(",".join(map(str, kept)))
