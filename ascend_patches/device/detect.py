"""Finds the facts about this machine without initialising its device, since vLLM may fork."""

import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType

from packaging.version import Version

from ascend_patches.core.facts import Facts, base_release
from ascend_patches.device.libdevice import cann_libdevice
from ascend_patches.device.profiles import UNKNOWN_ASCEND, Profile, profile_of_chip
from ascend_patches.errors import PatchError, summarise


def detect(environ: Mapping[str, str], chosen: Profile | None) -> Facts:
    problems = []
    chip, cann = "", None
    try:
        if is_importable("torch_npu"):
            chip, cann = _ask_torch_npu(importlib.import_module("torch_npu"))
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
    vllm, why_no_vllm = None, Facts.why_no_vllm
    if override := environ.get("VLLM_VERSION", "").strip():
        vllm = base_release(override, "VLLM_VERSION", "Name a release such as 0.26.0.")
    elif installed := installed_version("vllm"):
        cure = "Nothing is patched until VLLM_VERSION names the release that this build follows."
        try:
            vllm = base_release(installed, "vLLM's version", cure)
        except PatchError as error:
            # A source tree that was never built says "dev". That is no bad setting of ours.
            why_no_vllm = str(error).rstrip(".")
            if profile:
                problems.append(str(error))
    vllm_ascend = installed_version("vllm_ascend")
    return Facts(
        vllm=vllm,
        vllm_ascend=base_release(vllm_ascend, "vllm-ascend's version") if vllm_ascend else None,
        profile=profile,
        cann=cann,
        chip=chip,
        detected=bool(chip) and chosen is None,
        problems=tuple(problems),
        why_no_vllm=why_no_vllm,
    )


def installed_version(package: str) -> str:
    """Prefer what is loaded: a source tree on the path has no metadata, or stale metadata."""
    loaded = getattr(sys.modules.get(package), "__version__", None)
    if isinstance(loaded, str):
        return loaded
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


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


def _ask_torch_npu(torch_npu: ModuleType) -> tuple[str, Version | None]:
    if not torch_npu.npu.is_available():
        return "", None
    # With no index this call would initialise the device, as get_soc_version always does.
    chip = torch_npu.npu.get_device_name(0).strip() or _chip_of_vllm_ascend_build()
    get_cann_version = getattr(torch_npu.npu.utils, "get_cann_version", lambda: "")
    # CANN writes 8.3.RC1 and 8.5.0.alpha001; an old one answers with nothing.
    release = re.match(r"\d+(\.\d+)+", get_cann_version() or "")
    return chip, Version(release[0]) if release else None


def _chip_of_vllm_ascend_build() -> str:
    if not is_importable("vllm_ascend._build_info"):
        return UNKNOWN_ASCEND.name
    build = importlib.import_module("vllm_ascend._build_info")
    return str(getattr(build, "__device_type__", UNKNOWN_ASCEND.name))
