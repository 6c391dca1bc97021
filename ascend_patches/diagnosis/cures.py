"""Says whether a patch cures an error on the release that logged it, by asking the gates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ascend_patches.core.facts import Facts, base_release
from ascend_patches.core.gates import decide
from ascend_patches.core.profiles import PROFILES, Profile
from ascend_patches.core.registry.records import Patch
from ascend_patches.core.settings import Settings, profile_named
from ascend_patches.errors import PatchError


@dataclass(frozen=True)
class Known:
    value: str
    source: str  # option, log, this machine or assumed


Machine = Mapping[str, Known]


@dataclass(frozen=True)
class Cure:
    id: str
    verdict: str  # cures, may cure, already applied or does not apply
    reason: str


def machine_of(
    given: Mapping[str, str], logged: Mapping[str, str], here: Mapping[str, str]
) -> Machine:
    """Options come first, then the log, then what is installed here."""
    known = {fact: Known(value, "log") for fact, value in logged.items()}
    known |= {fact: Known(value, "option") for fact, value in given.items()}
    # What is installed here says nothing of a log from another release.
    named = known.get("vllm") or known.get("vllm_ascend")
    if not named or ("vllm" in here and _minor(here["vllm"]) == _minor(named.value)):
        known = {fact: Known(value, "this machine") for fact, value in here.items()} | known
    # The two share their numbers. As for `status`, --vllm alone means vLLM without the plugin.
    if "vllm_ascend" in known:
        known.setdefault("vllm", Known(known["vllm_ascend"].value, "assumed"))
    elif "vllm" in known and ("plugin" in logged or "vllm" not in given):
        known["vllm_ascend"] = Known(_minor(known["vllm"].value), "assumed")
    return {fact: known[fact] for fact in ("vllm", "vllm_ascend", "chip", "cann") if fact in known}


def cure_by(patch: Patch, machine: Machine, applied: str, is_unconfirmed: bool) -> Cure:
    verdict, reason = _verdict(patch, machine)
    if patch.id in re.findall(r"\w+", applied):
        verdict = "already applied"
        reason = "the log shows it applied before this error, so the cause is another"
    elif is_unconfirmed and verdict != "does not apply":
        doubt = "other faults give this message too, and the log lacks the cause's traceback"
        verdict, reason = "may cure", "; ".join(filter(None, (doubt, reason)))
    return Cure(patch.id, verdict, reason)


def _verdict(patch: Patch, machine: Machine) -> tuple[str, str]:
    if "vllm" not in machine:
        return "may cure", "the log names no release: add --vllm and --vllm-ascend"
    versions = {f: base_release(machine[f].value, f) for f in machine if f != "chip"}
    decisions = {
        profile.name: decide(
            patch,
            Facts(versions["vllm"], profile, versions.get("vllm_ascend"), versions.get("cann")),
            Settings(),
        )
        for profile in _profiles(machine)
    }
    chips = [chip for chip, decision in decisions.items() if decision.state == "pending"]
    if not chips:
        return "does not apply", next(iter(decisions.values())).reason
    if len(chips) < len(decisions):
        return "cures", f"on the {', '.join(chips)}; the log names no chip, so add --device"
    return "cures", ""


def profile_of(chip: str) -> Profile | None:
    try:
        return profile_named(chip, "the log's chip")
    except PatchError:
        return None


def _profiles(machine: Machine) -> list[Profile]:
    named = profile_of(machine["chip"].value) if "chip" in machine else None
    return [named] if named else [p for p in PROFILES.values() if "ascend" in p.capabilities]


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])
