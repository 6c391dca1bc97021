"""`ascend-patches drift VERSION|WHEEL|DIR`."""

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from packaging.version import Version

from ascend_patches.cli.report import Report, table
from ascend_patches.core.facts import base_release
from ascend_patches.core.gates import describe_range
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch
from ascend_patches.core.settings import site_registries
from ascend_patches.drift import baseline, sources
from ascend_patches.drift.download import release_named
from ascend_patches.drift.examination import Examination
from ascend_patches.drift.findings import ALARMS, STATES, Finding
from ascend_patches.drift.package import TITLES
from ascend_patches.drift.usage import symbols_of
from ascend_patches.errors import PatchError

SUMMARY = "Say whether another release has changed what the patches rely on."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="VERSION|WHEEL|DIR",
        help="a vLLM version, vllm-ascend==VERSION, or a wheel, sdist or folder of either",
    )
    parser.add_argument(
        "--against",
        metavar="VERSION|WHEEL|DIR",
        help="compare with this, and show both sides (default: the nearest pinned release)",
    )


def run(args: argparse.Namespace) -> Report:
    patches = loader.load(site_registries(os.environ))
    examinations = _examinations(args)
    found = {patch.id: _findings(patch, examinations) for patch in patches}
    alarmed = [name for name in found if _worst(found[name]) in ALARMS]
    notes = list(_notes(args.source, examinations, patches, found))
    data = {
        "ok": not alarmed,
        "examined": [
            {
                "package": one.package.name,
                "version": one.package.version and str(one.package.version),
                "release": str(one.release),
            }
            for one in examinations
        ],
        "patches": [
            {
                "id": name,
                "state": _worst(findings),
                "needs_attention": name in alarmed,
                "symbols": list(map(asdict, findings)),
            }
            for name, findings in found.items()
        ],
        "notes": notes,
    }
    rows = [(name, _worst(findings), _summary(findings)) for name, findings in found.items()]
    sections = [
        ", ".join(str(one.package) for one in examinations),
        table(("PATCH", "STATE", "DETAIL"), rows),
        *_alarms(found),
        "\n".join(notes),
        f"Needs attention: {', '.join(alarmed)}." if alarmed else "No patch needs attention.",
    ]
    return Report(data, "\n\n".join(filter(None, sections)), ok=not alarmed)


def _examinations(args: argparse.Namespace) -> list[Examination]:
    packages = sources.open_source(args.source)
    others = {p.name: p for p in sources.open_source(args.against)} if args.against else {}
    if others and not any(package.name in others for package in packages):
        raise PatchError(
            f"--against {args.against} holds no {TITLES[packages[0].name]}. Give the same package "
            "on both sides; a bare version means vLLM, so write vllm-ascend==VERSION for the other."
        )
    overrides: dict[str, Version] = {}
    # It holds for a build at hand, as it would at a start. A version that was typed is meant.
    if (stated := os.environ.get("VLLM_VERSION", "").strip()) and sources.is_path(args.source):
        overrides["vllm"] = base_release(stated, "VLLM_VERSION")
    pins = baseline.load()
    return [
        Examination(p, pins[p.name], others.get(p.name), overrides.get(p.name)) for p in packages
    ]


def _findings(patch: Patch, examinations: Sequence[Examination]) -> list[Finding]:
    examined = {one.package.name for one in examinations}
    return [finding for one in examinations for finding in one.findings(patch)] + [
        Finding(
            str(symbol), kind, "not examined", f"in {TITLES.get(symbol.package, symbol.package)}"
        )
        for symbol, kind in symbols_of(patch).items()
        if symbol.package not in examined
    ]


def _worst(findings: Sequence[Finding]) -> str:
    return min((finding.state for finding in findings), key=STATES.index)


def _summary(findings: Sequence[Finding]) -> str:
    if _worst(findings) in ("unused", "not examined"):
        return findings[0].detail
    counts = Counter(finding.state for finding in findings)
    tally = ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])
    bases = [f"compared with {f.compared_with}" for f in findings if f.compared_with]
    bases += [
        "by existence and parameters alone" for f in findings if f.place and not f.compared_with
    ]
    return "; ".join((tally, *dict.fromkeys(bases)))


def _alarms(found: dict[str, list[Finding]]) -> Iterator[str]:
    """Show a symbol once, however many patches share it."""
    users: dict[Finding, list[str]] = {}
    for name, findings in found.items():
        for finding in findings:
            if finding.state in ALARMS:
                users.setdefault(finding, []).append(name)
    for finding, names in users.items():
        where = f", at {finding.place}" if finding.place else ""
        lines = (f"a {finding.kind} of {', '.join(names)}{where}", finding.detail, *finding.diff)
        yield "\n  ".join((f"{finding.state}: {finding.symbol}", *filter(None, lines)))


def _notes(
    source: str,
    examinations: Sequence[Examination],
    patches: Sequence[Patch],
    found: dict[str, list[Finding]],
) -> Iterator[str]:
    if not sources.is_path(source) and (typed := release_named(source)[1]).local:
        yield f"This is the public release. To examine {typed} itself, give its wheel or folder."
    for one in examinations:
        if one.note:
            yield one.note
        name = one.package.name
        spans = (
            patch.tested_vllm if name == "vllm" else patch.tested_vllm_ascend
            for patch in patches
            if any(symbol.package == name for symbol in symbols_of(patch))
        )
        for span in dict.fromkeys(span for span in spans if one.release not in span):
            yield (
                f"{TITLES[name]} {one.release} is outside the tested range {describe_range(span)}, "
                "so those patches are skipped there until you set ASCEND_PATCH_<ID>=force."
            )
    if any(line.startswith("- (") for each in found.values() for f in each for line in f.diff):
        yield "To see the removed statements too, add --against VERSION|WHEEL|DIR."
