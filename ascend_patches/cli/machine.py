"""The patches' states on this machine, or on one that the command line describes."""

import argparse
import importlib
import os
import platform
from dataclasses import replace

from packaging.version import Version

from ascend_patches.core import labels
from ascend_patches.core.facts import TITLES, Build, Facts, base_release, cann_release
from ascend_patches.core.gates import decide_all, targets_of
from ascend_patches.core.profiles import PROFILES
from ascend_patches.core.registry.records import Patch
from ascend_patches.core.settings import profile_named
from ascend_patches.errors import PatchError, suggest, summarise
from ascend_patches.patching import process
from ascend_patches.patching.detect import installed_builds, software_versions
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
    builds = _builds(args)
    if not (profile and "vllm" in builds):
        raise PatchError("to answer for another machine, give --vllm VERSION --device PROFILE.")
    facts = Facts(
        vllm=builds["vllm"].release,
        profile=profile,
        vllm_ascend=builds["vllm_ascend"].release if "vllm_ascend" in builds else None,
        cann=cann_option(args.cann) if args.cann else None,
        builds=tuple(builds.values()),
    )
    decisions = decide_all(manager.patches, facts, manager.settings)
    manager.notices.of_decisions(manager.patches, decisions)
    return facts, [
        PatchStatus(name, d.state, d.reason, fallback=d.loss) for name, d in decisions.items()
    ]


def cann_option(text: str) -> Version:
    if release := cann_release(text):
        return release
    raise PatchError(f"--cann is {text!r}, which is not a version. Name one such as 8.5.0.")


def _builds(args: argparse.Namespace) -> dict[str, Build]:
    manager = process.manager()
    built_in = manager.services[0]

    def warn(build: Build) -> Build:
        # Outside the range, the patches' own reasons say it.
        if build.release in labels.tested(built_in)[build.package]:
            manager.notices.warn(
                f"this answer goes by the label of {build}, but a start goes by its code. Run "
                "`ascend-patches status` on that machine, or `ascend-patches drift` on the build."
            )
        return build

    typed = (
        Build(package, label, base_release(label, f"--{package.replace('_', '-')}"))
        for package in TITLES
        if (label := vars(args)[package])
    )
    # This machine's vLLM comes with this machine's plugin.
    own = () if args.vllm else installed_builds(os.environ)
    return {build.package: build for build in (*own, *labels.identify(typed, built_in, warn))}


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
    """A label is given only where it is not the release that the build is taken for."""
    mislabelled = {build.package: build.label for build in facts.builds if build.is_mislabelled}
    known = {
        "vllm": facts.vllm,
        "vllm_label": mislabelled.get("vllm"),
        "vllm_ascend": facts.vllm_ascend,
        "vllm_ascend_label": mislabelled.get("vllm_ascend"),
        "profile": facts.profile and facts.profile.name,
        "chip": facts.chip,
        "cann": facts.cann,
    }
    return {name: str(value) if value else None for name, value in known.items()}


def for_bug_report(facts: Facts, device: str) -> dict[str, str | None]:
    return {
        **software_versions(facts),
        "profile": facts.profile.name if facts.profile else None,
        "device": device,
        "python": platform.python_version(),
        "platform": platform.platform(),
    }


def headline(facts: dict[str, str | None]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value)
