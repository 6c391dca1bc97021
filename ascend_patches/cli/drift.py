"""`ascend-patches drift VERSION|WHEEL|DIR ...`."""

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from ascend_patches.cli.report import Report, table
from ascend_patches.core import settings
from ascend_patches.core.facts import base_release
from ascend_patches.core.registry import loader
from ascend_patches.drift import baseline, forcing, sources
from ascend_patches.drift.download import release_named
from ascend_patches.drift.examination import Examination, Verdict, releases_of, verdict_on
from ascend_patches.drift.findings import ALARMS, STATES, Finding
from ascend_patches.drift.package import TITLES
from ascend_patches.drift.usage import Releases
from ascend_patches.errors import PatchError

SUMMARY = "Say whether another release has changed what the patches rely on."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="VERSION|WHEEL|DIR",
        help="a vLLM version, vllm-ascend==VERSION, or a wheel, sdist or folder of either. "
        "Give both packages, as you will install them",
    )
    parser.add_argument(
        "--against",
        nargs="+",
        action="extend",
        default=[],
        metavar="VERSION|WHEEL|DIR",
        help="compare with these, and show both sides (default: the nearest pinned release)",
    )


def run(args: argparse.Namespace) -> Report:
    named, against = args.sources, args.against
    if not named:
        if len(against) < 2:
            raise PatchError("name what to examine, as in `drift 0.26.0 vllm-ascend==0.26.0rc1`.")
        *against, last = against  # `drift --against OLD NEW`
        named = [last]
    patches = loader.load(settings.site_registries(os.environ))
    examinations = _examinations(named, against)
    releases = releases_of(examinations)
    verdicts = [verdict_on(patch, examinations) for patch in patches]
    # A service runs whenever some patch does, so no tested range holds it back.
    services = [replace(verdict_on(one, examinations), untested="") for one in loader.services()]
    both = [*verdicts, *services]
    alarmed = [verdict.patch.id for verdict in both if verdict.needs_attention]
    safe = {v.patch.toggle: chips for v in verdicts if (chips := forcing.safe_chips(v, releases))}
    notes = [*_about_builds(named, examinations), *_advice(verdicts, releases)]
    if any(line.startswith("- (") for v in both for found in v.findings for line in found.diff):
        notes.append("To see the removed statements too, add --against VERSION|WHEEL|DIR.")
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
        "patches": list(map(_as_data, verdicts)),
        "services": list(map(_as_data, services)),
        "safe_to_force": safe,
        "notes": notes,
    }
    rows = [(verdict.patch.id, verdict.state, _summary(verdict)) for verdict in both]
    sections = [
        ", ".join(str(one.package) for one in examinations),
        table(("PATCH", "STATE", "DETAIL"), rows),
        *alarms(both),
        "\n".join(notes),
        *(_toggles(safe) if any(verdict.untested for verdict in verdicts) else ()),
        f"Needs attention: {', '.join(alarmed)}." if alarmed else "No patch needs attention.",
    ]
    return Report(data, "\n\n".join(filter(None, sections)), ok=not alarmed)


def _examinations(named: Sequence[str], against: Sequence[str]) -> list[Examination]:
    builds = sources.open_sources(named)
    others = {name: package for name, (_, package) in sources.open_sources(against).items()}
    if others and not others.keys() & builds.keys():
        raise PatchError(
            f"--against {' '.join(against)} holds no {TITLES[next(iter(builds))]}. Give the same "
            "package on both sides; a bare version means vLLM, so write vllm-ascend==VERSION for "
            "the other."
        )
    stated, pins = os.environ.get("VLLM_VERSION", "").strip(), baseline.load()
    examinations = []
    for name, (text, package) in builds.items():
        # It holds for a build at hand, as it would at a start. A version that was typed is meant.
        applies = stated and name == "vllm" and sources.is_path(text)
        override = base_release(stated, "VLLM_VERSION") if applies else None
        examinations.append(Examination(package, pins[name], others.get(name), override))
    return examinations


def _as_data(verdict: Verdict) -> dict[str, object]:
    return {
        "id": verdict.patch.id,
        "state": verdict.state,
        "needs_attention": verdict.needs_attention,
        "untested": bool(verdict.untested),
        "symbols": list(map(asdict, verdict.findings)),
    }


def _summary(verdict: Verdict) -> str:
    findings = verdict.findings
    untested = ["outside its tested range"] if verdict.untested else []
    if verdict.state in ("unused", "not examined"):
        return "; ".join((*untested, findings[0].detail))
    counts = Counter(finding.state for finding in findings)
    tally = ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])
    bases = [f"compared with {f.compared_with}" for f in findings if f.compared_with]
    bases += [
        "by existence and parameters alone" for f in findings if f.place and not f.compared_with
    ]
    return "; ".join((*untested, tally, *dict.fromkeys(bases)))


def alarms(verdicts: Sequence[Verdict]) -> Iterator[str]:
    """Show a symbol once, however many patches share it."""
    users: dict[Finding, list[str]] = {}
    for verdict in verdicts:
        for finding in verdict.findings:
            if finding.state in ALARMS:
                users.setdefault(finding, []).append(verdict.patch.id)
    for finding, names in users.items():
        role = "read by" if finding.kind == "use" else f"a {finding.kind} of"
        where = f", at {finding.place}" if finding.place else ""
        lines = (f"{role} {', '.join(names)}{where}", finding.detail, *finding.diff)
        yield "\n  ".join((f"{finding.state}: {finding.symbol}", *filter(None, lines)))


def _about_builds(named: Sequence[str], examinations: Sequence[Examination]) -> Iterator[str]:
    for text in named:
        if not sources.is_path(text) and (typed := release_named(text)[1]).local:
            yield f"This is the public release. To examine {typed}, give its wheel or folder."
    yield from (one.note for one in examinations if one.note)


def _advice(verdicts: Sequence[Verdict], releases: Releases) -> Iterator[str]:
    untested = [verdict for verdict in verdicts if verdict.untested]
    for reason in dict.fromkeys(verdict.untested for verdict in untested):
        yield f"{reason}, so the patches with that range are skipped there."
    if lacking := [title for name, title in TITLES.items() if name not in releases]:
        if untested:
            yield (
                f"The {lacking[0]} that you will run may have a patch's fix itself. To learn what "
                "is safe to force, give both packages in one command."
            )
    elif unknown := [verdict.patch.id for verdict in untested if verdict.state == "present"]:
        yield f"There is nothing to compare {', '.join(unknown)} with. Add --against."
    forced = settings.parse(os.environ, [v.patch for v in verdicts], loader.services()).forced
    for patch in (verdict.patch for verdict in verdicts if verdict.patch.id in forced):
        for reason, chips in forcing.harm_of_forcing(patch, releases).items():
            yield f"Remove {patch.toggle}=force on the {', '.join(chips)}: {reason}."


def _toggles(safe: dict[str, list[str]]) -> Iterator[str]:
    by_chips: dict[str, list[str]] = {}
    for toggle, chips in safe.items():
        by_chips.setdefault(", ".join(chips), []).append(f"{toggle}=force")
    for names, lines in by_chips.items():
        yield "\n  ".join((f"Safe to force on the {names}:", *lines))
    yield (
        "Force no other patch. Run `ascend-patches verify` on the new install."
        if safe
        else "Force no patch: none is known to be safe on this release."
    )
