"""Runs the probes on one server, and gives each a verdict."""

import contextlib
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tqdm import tqdm

from ascend_patches.remote import catalogue, fixes
from ascend_patches.remote.api import Api, Died
from ascend_patches.remote.catalogue import Probe
from ascend_patches.remote.connection import Connection, Unusable
from ascend_patches.remote.messages import Request
from ascend_patches.remote.survey import Survey, Untold
from ascend_patches.remote.trials import Fault, is_proof

ROUNDS = 4
UNTOLD = "could not tell"
_BESIDE = 6


@dataclass(frozen=True)
class Result:
    option: str
    verdict: str  # right, wrong, crash, refused or could not tell
    reason: str
    request: dict[str, Any] | None = None  # its route and its body
    expected: str | None = None
    got: str | None = None
    beside: list[dict[str, Any]] = field(default_factory=list)
    patches: list[str] = field(default_factory=list)


@dataclass
class Findings:
    server: dict[str, Any]
    results: list[Result] = field(default_factory=list)
    not_offered: list[str] = field(default_factory=list)
    stopped: str | None = None  # why the run ended early


def check(
    url: str,
    model: str | None = None,
    logprobs_mode: str | None = None,
    is_idle: bool = False,
    names: Sequence[str] = (),
    seed: int | None = None,
) -> Findings:
    """Raises PatchError if no probe could start."""
    probes = catalogue.selected(names)
    with contextlib.closing(Connection(url)) as connection:
        try:
            api = Api(connection, model, is_idle)
        except Died as death:
            raise Unusable(f"the server died before the first probe: {death.error}") from None
        survey = Survey(api, random.Random(seed), logprobs_mode)
        findings = Findings({"url": connection.url, "model": connection.quote(api.model)})
        with tqdm(probes, unit="option", leave=False) as progress:
            for probe in progress:
                progress.set_description(probe.name)
                _add(findings, survey, probe)
        findings.server |= {
            "vllm": api.vllm,
            "logprobs_mode": survey.seen_mode,
            "margin": round(survey.margin, 3) if "noise" in vars(survey) else None,
            "traffic_watched": api.traffic.is_visible,
            "requests": api.requests,
        }
        return findings


def _add(findings: Findings, survey: Survey, probe: Probe) -> None:
    result = Result(probe.name, UNTOLD, "the run had stopped")
    try:
        if not findings.stopped:
            if probe.routes and not any(survey.api.offers(probe.name, r) for r in probe.routes):
                findings.not_offered.append(probe.name)
                return
            judged = _verdict(survey, probe)
            # Another client's request may be the cause of what was just seen.
            survey.api.require_no_traffic()
            result = judged
    except Died as death:
        findings.stopped = f"the server died during the probe of {probe.name}."
        fault = Fault(death.request, "an answer or a refusal", death.error, beside=death.beside)
        result = _with_fault(survey, probe, "crash", "the server answers no more", fault)
    except Unusable as error:
        findings.stopped = str(error)
    except KeyboardInterrupt:
        findings.stopped = "it was interrupted."
    if result.verdict == "right":
        survey.right.add(probe.name)
    findings.results.append(result)


def _verdict(survey: Survey, probe: Probe) -> Result:
    lacking = [name for name in probe.needs if name not in survey.right]
    if not set(lacking) <= set(probe.despite):
        return _builds_on(probe, lacking[0])
    faults: list[Fault] = []
    doubt = "what the option did could not be told from noise"
    for number in range(ROUNDS):
        survey.doubted = {fault.history for fault in faults}
        try:
            if number:
                survey.widen()
            played = probe.play(survey)
        except Untold as error:
            doubt = str(error)
            continue
        faults += played.faults
        requests = [trial.request for trial in played.trials if trial.request.options]
        if requests:
            # An engine may die just after its last answer.
            survey.api.require_life(requests[-1])
            if played.is_served:
                survey.served[probe.name] = requests
        if is_proof(faults):
            fault = min(faults, key=lambda each: len(each.beside))
            reason = "only beside other requests" if fault.beside else "also when it is sent alone"
            return _with_fault(survey, probe, "wrong", reason, fault)
        if played.refusal and not faults:
            return Result(probe.name, "refused", played.refusal)
        if lacking and not faults:
            return _builds_on(probe, lacking[0])
        if played.shown and not faults:
            return Result(probe.name, "right", probe.right.format(mode=survey.seen_mode))
    if faults:
        reason = "one answer looked wrong, and no second one did"
        return _with_fault(survey, probe, UNTOLD, reason, faults[0])
    return Result(probe.name, UNTOLD, doubt)


def _builds_on(probe: Probe, other: str) -> Result:
    return Result(probe.name, UNTOLD, f"it builds on {other}, which was not found right")


def _with_fault(survey: Survey, probe: Probe, verdict: str, reason: str, fault: Fault) -> Result:
    api = survey.api

    def shown(asked: Request) -> dict[str, Any]:
        if asked.prompts[1:] and len(set(asked.prompts)) == 1:
            # The same draws, in a request that is short enough to read.
            options = asked.options | {"n": asked.answers}
            asked = replace(asked, prompts=asked.prompts[:1], options=options)
        asked = replace(asked, prompts=asked.prompts[:_BESIDE])  # a batch of the reference is long
        return {"route": asked.route, "body": asked.body(api.common)}

    options = {probe.name, *fault.request.options} - set(probe.tools)
    if probe.name != "temperature":
        options.discard("temperature")  # every random request sets it
    beside = list({repr(each): each for each in fault.beside}.values())[:_BESIDE]
    return Result(
        probe.name,
        verdict,
        reason,
        shown(fault.request),
        api.connection.quote(fault.expected),
        api.connection.quote(fault.got),
        list(map(shown, beside)),
        fixes.patches_for(options, probe.patches, api.vllm),
    )
