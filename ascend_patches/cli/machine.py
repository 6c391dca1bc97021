"""The patches' states on this machine, or on one that the command line describes."""

import argparse
import importlib
import os
import platform
from dataclasses import replace

from ascend_patches.core.facts import Facts, base_release
from ascend_patches.core.gates import decide_all, targets_of
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry.records import Patch
from ascend_patches.core.settings import profile_named
from ascend_patches.errors import PatchError, suggest, summarise
from ascend_patches.patching import process
from ascend_patches.patching.detect import installed_version, software_versions
from ascend_patches.patching.notices import PatchStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    other = parser.add_argument_group("to answer for another machine")
    other.add_argument("--vllm", metavar="VERSION")
    other.add_argument(
        "--device",
        metavar="PROFILE",
        help=f"{', '.join(PROFILES)}, or the driver's name, such as Ascend910B3",
    )
    other.add_argument(
        "--vllm-ascend", metavar="VERSION", help="give it with --vllm, if that machine has it"
    )
    other.add_argument("--cann", metavar="VERSION")


def patch_named(name: str) -> Patch:
    patches = {patch.id: patch for patch in process.manager().patches}
    if name.lower() not in patches:
        raise PatchError(f"there is no patch {name!r}. {suggest(name, patches)}")
    return patches[name.lower()]


def is_for_another_machine(args: argparse.Namespace) -> bool:
    return bool(args.vllm or args.device or args.vllm_ascend or args.cann)


def states(args: argparse.Namespace) -> tuple[Facts, list[PatchStatus]]:
    manager = process.manager()
    # Whoever strict mode has stopped comes here to see why.
    manager.notices.strict = False
    if not is_for_another_machine(args):
        return here()
    profile = profile_named(args.device, "--device") if args.device else manager.settings.device
    vllm = args.vllm or os.environ.get("VLLM_VERSION") or installed_version("vllm")
    if not (profile and vllm):
        raise PatchError("to answer for another machine, give --vllm VERSION --device PROFILE.")
    # This machine's vLLM comes with this machine's plugin.
    vllm_ascend = args.vllm_ascend or ("" if args.vllm else installed_version("vllm_ascend"))
    cure = "Name a release such as 0.26.0."
    facts = Facts(
        vllm=base_release(vllm, "--vllm", cure)
        if args.vllm
        else base_release(vllm, "vLLM's version"),
        profile=profile,
        vllm_ascend=base_release(vllm_ascend, "--vllm-ascend", cure) if vllm_ascend else None,
        cann=base_release(args.cann, "--cann", "Name one such as 8.5.0.") if args.cann else None,
    )
    decisions = decide_all(manager.patches, facts, manager.settings)
    manager.notices.of_decisions(manager.patches, decisions)
    return facts, [PatchStatus(name, d.state, d.reason) for name, d in decisions.items()]


def here() -> tuple[Facts, list[PatchStatus]]:
    """Load each pending patch's modules, so that its signatures are really checked."""
    manager = process.manager()
    manager.advance(decide=True, may_ask_runtime=True)  # this process will choose no device
    pending = {record.id for record in manager.status() if record.state == "pending"}
    if manager.error:
        raise manager.error
    assert manager.facts is not None
    unloadable = {}
    for patch in manager.patches:
        for target in targets_of(patch, manager.facts) if patch.id in pending else ():
            try:
                importlib.import_module(target.symbol.module)
            except PatchError:
                raise
            except Exception as error:
                unloadable[patch.id] = f"{target.symbol.module} does not load ({summarise(error)})"
    return manager.facts, [
        replace(record, reason=unloadable.get(record.id, record.reason))
        if record.state == "pending"
        else record
        for record in manager.status()
    ]


def describe(facts: Facts) -> dict[str, str | None]:
    known = {
        "vllm": facts.vllm,
        "vllm_ascend": facts.vllm_ascend,
        "profile": facts.profile and facts.profile.name,
        "chip": facts.chip,
        "cann": facts.cann,
    }
    return {name: str(value) if value else None for name, value in known.items()}


def for_bug_report(facts: Facts, device: str) -> dict[str, str | None]:
    return {
        **describe(facts),
        **software_versions(facts),
        "device": device,
        "python": platform.python_version(),
        "platform": platform.platform(),
    }


def headline(facts: dict[str, str | None]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value)
