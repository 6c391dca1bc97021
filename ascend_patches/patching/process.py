"""This process's one manager, and vLLM's way in to it."""

import functools
import os
import sys
from pathlib import Path

from ascend_patches.core import settings
from ascend_patches.patching import workers
from ascend_patches.patching.manager import Manager

_ACCELERATOR_NODES = ("/dev/davinci_manager", "/dev/nvidiactl", "/dev/dxg")


@functools.cache
def manager() -> Manager:
    created = Manager(os.environ)
    # Triton reads this once, as it is imported.
    simulated = created.settings.device and created.settings.enabled and not has_accelerator()
    if simulated and "triton" not in sys.modules:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    workers.share_settings(
        os.environ, settings.names_set(os.environ, (*created.patches, *created.services))
    )
    if created.settings.enabled and (exclusion := workers.plugin_exclusion(os.environ)):
        created.notices.warn(exclusion)
    created.arm()
    return created


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""
    manager().start()
    if manager().is_active():
        from ascend_patches.patching import live

        live.publish(manager())


def has_accelerator() -> bool:
    """Look for a driver's device node, since asking torch would mean importing it."""
    return any(Path(node).exists() for node in _ACCELERATOR_NODES)
