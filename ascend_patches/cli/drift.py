"""`ascend-patches drift VERSION|WHEEL|DIR ...`."""

import argparse
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from ascend_patches.cli.output import Report, table
from ascend_patches.core import labels, settings
from ascend_patches.core.facts import TITLES, Build, Facts
from ascend_patches.core.gates import decide
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch
from ascend_patches.drift import baseline, sources
from ascend_patches.drift.download import release_named
from ascend_patches.drift.examination import Examination, Verdict, machines, verdict_on
from ascend_patches.drift.findings import ALARMS, STATES, Finding
from ascend_patches.drift.recognition import installed, recognise
from ascend_patches.errors import PatchError

SUMMARY = "Say whether another release has changed what the patches rely on."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="VERSION|WHEEL|DIR",
        help="a vLLM version, vllm-ascend==VERSION, or a wheel, sdist or folder of either. "
        "Give both packages, as you will install them (default: those installed here)",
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
    if not named and len(against) > 1:
        *against, last = against  # `drift --against OLD NEW`
        named = [last]
    named = named or [str(one.root / one.name) for one in map(installed, TITLES) if one]
    if not named:
        raise PatchError("name what to examine, as in `drift 0.26.0 vllm-ascend==0.26.0rc1`.")
    patches = loader.load(settings.site_registries(os.environ))
    with tempfile.TemporaryDirectory(prefix="ascend-patches-") as scratch:
        examinations = _examinations(named, against, patches[0], scratch)
        verdicts = [verdict_on(patch, examinations) for patch in patches]
        # A service runs on any release.
        services = [replace(verdict_on(s, examinations), untested={}) for s in loader.services()]
    both = [*verdicts, *services]
    alarmed = [verdict.patch.id for verdict in both if verdict.needs_attention]
    # Either package may have a patch's fix itself.
    is_pair = len(examinations) == len(TITLES)
    safe = {v.patch.toggle: list(v.untested) for v in verdicts if is_pair and _is_safe_to_force(v)}
    notes = [*_about_builds(named, examinations), *_advice(verdicts, is_pair)]
    notes += _harm_of_forcing(patches, machines(examinations)) if is_pair else ()
    if any(line.startswith("- (") for v in both for found in v.findings for line in found.diff):
        notes.append("To see the removed statements too, add --against VERSION|WHEEL|DIR.")
    data = {
        "ok": not alarmed,
        "examined": [
            {
                "package": one.package.name,
                "version": one.package.version and str(one.package.version),
                "release": str(one.build.release),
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
        ", ".join(str(one.build) for one in examinations),
        table(("PATCH", "STATE", "DETAIL"), rows),
        *alarms(both),
        "\n".join(notes),
        *_toggles(safe),
        f"Needs attention: {', '.join(alarmed)}." if alarmed else "No patch needs attention.",
    ]
    return Report(data, "\n\n".join(filter(None, sections)), ok=not alarmed)


def _examinations(
    named: Sequence[str], against: Sequence[str], built_in: Patch, scratch: str
) -> list[Examination]:
    builds = sources.open_sources(named, scratch)
    others = {name: one for name, (_, one) in sources.open_sources(against, scratch).items()}
    if others and not others.keys() & builds.keys():
        raise PatchError(
            f"--against {' '.join(against)} holds no {TITLES[next(iter(builds))]}. Give the same "
            "package on both sides; a bare version means vLLM, so write vllm-ascend==VERSION for "
            "the other."
        )
    pins = baseline.load()

    def examine(build: Build) -> Build:
        return recognise(build, builds[build.package][1], pins[build.package])

    # An override holds for a build at hand, as at a start. A version that was typed is meant.
    labelled = (
        labels.labelled(name, str(one.version or ""), os.environ if sources.is_path(text) else {})
        for name, (text, one) in builds.items()
    )
    return [
        Examination(build, builds[build.package][1], pins[build.package], others.get(build.package))
        for build in labels.identify(labelled, built_in, examine)
    ]


def _is_safe_to_force(verdict: Verdict) -> bool:
    """Only a site's patch can need it: a built-in one that is unchanged applies by itself."""
    states = {finding.state for finding in verdict.findings}
    return bool(verdict.untested) and states <= {"unchanged", "unused", "not examined"}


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
    untested = ["skipped as untested"] if verdict.untested else []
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
    for build in (one.build for one in examinations if one.build.is_mislabelled):
        yield f"{build}: {build.stated_by or 'its code'} says so."


def _advice(verdicts: Sequence[Verdict], is_pair: bool) -> Iterator[str]:
    untested = [verdict for verdict in verdicts if verdict.untested]
    if untested:
        ids = ", ".join(verdict.patch.id for verdict in untested)
        yield f"A start would skip {ids}: their code has changed, or is outside the tested range."
    if untested and not is_pair:
        yield "To learn what is safe to force, give both packages in one command."
    elif unknown := [verdict.patch.id for verdict in untested if verdict.state == "present"]:
        yield f"There is nothing to compare {', '.join(unknown)} with. Add --against."


def _harm_of_forcing(patches: Sequence[Patch], everywhere: Sequence[Facts]) -> Iterator[str]:
    """`force` also overrides the skip for a release that has the fix itself."""
    forced = settings.Settings(forced=settings.parse(os.environ, patches, loader.services()).forced)
    chips: dict[tuple[str, str], list[str]] = {}
    for patch in patches:
        for facts in everywhere:
            if reason := decide(patch, facts, forced).overridden:
                chips.setdefault((patch.toggle, reason), []).append(facts.chip)
    for (toggle, reason), names in chips.items():
        yield f"Remove {toggle}=force on the {', '.join(names)}: {reason}."


def _toggles(safe: dict[str, list[str]]) -> Iterator[str]:
    by_chips: dict[str, list[str]] = {}
    for toggle, chips in safe.items():
        by_chips.setdefault(", ".join(chips), []).append(f"{toggle}=force")
    for names, lines in by_chips.items():
        yield "\n  ".join((f"Safe to force on the {names}:", *lines))
    if safe:
        yield "Force no other patch. Run `ascend-patches verify` on the new install."
