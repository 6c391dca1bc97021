"""Finds the facts about this machine.

Even `is_available()` can start the NPU runtime, which then ignores a later
ASCEND_RT_VISIBLE_DEVICES. So a server asks it nothing until its worker has chosen a device.
"""

import functools
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from packaging.version import Version

from ascend_patches.core import labels
from ascend_patches.core.facts import TITLES, Build, Facts, cann_release
from ascend_patches.core.libdevice import cann_libdevice
from ascend_patches.core.profiles import UNKNOWN_ASCEND, Profile, profile_of_chip
from ascend_patches.core.registry import loader
from ascend_patches.errors import summarise


def detect(
    environ: Mapping[str, str], chosen: Profile | None, may_ask_runtime: bool
) -> Facts | None:
    """Return None if only the runtime could name the chip, and it may not be asked yet."""
    problems = []
    chip, cann, chip_is_named = "", None, True
    try:
        if is_importable("torch_npu"):
            npu = importlib.import_module("torch_npu").npu
            if may_ask_runtime or npu.is_initialized():
                chip = (
                    (chip_name() or _family() or UNKNOWN_ASCEND.name) if npu.is_available() else ""
                )
            else:
                chip, chip_is_named = _family(), False
                if not (chip or chosen):
                    return None
            cann = _cann_version(npu) if chip else None
        elif chosen is None and is_importable("vllm_ascend"):
            problems.append(
                "vllm-ascend is installed but torch_npu is not, so nothing is patched. "
                "Install the torch-npu release that matches your torch."
            )
    except Exception as error:
        if chosen is None:
            problems.append(
                f"torch_npu does not work ({summarise(error)}), so nothing is patched. Source "
                "CANN's set_env.sh, and install the torch-npu release that matches your torch."
            )
    profile = chosen or (profile_of_chip(chip) if chip else None)
    if profile and "triton" in profile.capabilities:
        try:
            importlib.import_module("triton.language")
            if cann_libdevice():
                profile = replace(profile, capabilities=profile.capabilities | {"cann_libdevice"})
        except Exception as error:
            profile = replace(profile, capabilities=profile.capabilities - {"triton"})
            problems.append(
                f"Triton does not import ({summarise(error)}), so the patches use torch and those "
                "that need Triton are skipped. Install the triton-ascend that vllm-ascend pins."
            )
    # With no chip nothing is patched, so no code is read.
    builds = installed_builds(environ, may_read_code=profile is not None)
    releases = {build.package: build.release for build in builds}
    return Facts(
        vllm=releases.get("vllm"),
        vllm_ascend=releases.get("vllm_ascend"),
        profile=profile,
        cann=cann,
        chip=chip,
        chip_is_named=chip_is_named,
        detected=bool(chip) and chosen is None,
        problems=tuple(problems),
        builds=builds,
    )


def installed_builds(environ: Mapping[str, str], may_read_code: bool = True) -> tuple[Build, ...]:
    def examine(build: Build) -> Build:
        # A start on a plain, tested release never gets here.
        from ascend_patches.drift.recognition import recognise_installed

        return recognise_installed(build)

    named = (labels.labelled(package, installed_version(package), environ) for package in TITLES)
    # A variable in a fleet's shared settings does not install the plugin.
    builds = tuple(b for b in named if b.label or (b.stated_by and b.package == "vllm"))
    return labels.identify(builds, loader.services()[0], examine) if may_read_code else builds


def installed_version(package: str) -> str:
    """Prefer what is loaded: a source tree on the path has no metadata, or stale metadata."""
    loaded = getattr(sys.modules.get(package), "__version__", None)
    if isinstance(loaded, str):
        return str(loaded)  # torch has a subclass
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


@functools.cache
def software_versions(facts: Facts) -> dict[str, str | None]:
    packages = (
        "ascend_patches",
        "vllm",
        "vllm_ascend",
        "torch",
        "torch_npu",
        "triton",
        "triton_ascend",
    )
    return {
        **{package: installed_version(package) or None for package in packages},
        "vllm_taken_for": str(facts.vllm) if facts.vllm else None,
        "vllm_ascend_taken_for": str(facts.vllm_ascend) if facts.vllm_ascend else None,
        "chip": facts.chip or None,
        "cann": str(facts.cann) if facts.cann else None,
    }


def is_importable(module: str) -> bool:
    """Import nothing, unlike importlib.util.find_spec, which imports a module's parents."""
    if module in sys.modules:
        return sys.modules[module] is not None
    return _spec_of(module) is not None


def _spec_of(module: str) -> importlib.machinery.ModuleSpec | None:
    parent, _, name = module.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name)
    if parent in sys.modules:
        folders = getattr(sys.modules[parent], "__path__", None)
    else:
        folders = getattr(_spec_of(parent), "submodule_search_locations", None)
    return importlib.machinery.PathFinder.find_spec(name, list(folders or ()))


def chip_name() -> str:
    """The driver's name, such as Ascend910B3. This asks the runtime."""
    npu = importlib.import_module("torch_npu").npu
    # With no index this call would choose a device, as get_soc_version always does.
    return str(npu.get_device_name(npu.current_device() if npu.is_initialized() else 0)).strip()


@functools.cache
def after_set_device(callback: Callable[[], object]) -> None:
    npu = importlib.import_module("torch_npu").npu
    set_device = npu.set_device

    @functools.wraps(set_device)
    def set_device_and_call(*args: Any, **kwargs: Any) -> None:
        npu.set_device = set_device
        set_device(*args, **kwargs)
        callback()

    npu.set_device = set_device_and_call


def _cann_version(npu: Any) -> Version | None:
    """This reads CANN's installation, and does not reach a device."""
    get_cann_version = getattr(npu.utils, "get_cann_version", lambda: "")
    return cann_release(get_cann_version() or "")  # an old one answers with nothing


def _family() -> str:
    """The kind of chip that vllm-ascend was built for. Its worker refuses any other."""
    if not is_importable("vllm_ascend._build_info"):
        return ""
    build = importlib.import_module("vllm_ascend._build_info")
    return str(getattr(build, "__device_type__", None) or getattr(build, "__soc_version__", ""))
