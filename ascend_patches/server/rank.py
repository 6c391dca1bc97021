"""What each rank answers when its engine asks, between two steps."""

from typing import Any

from ascend_patches.core import runtime
from ascend_patches.patching import live, process

_DISABLED = "turned off by `ascend-patches disable`, until `enable` or a restart"


def report() -> dict[str, Any]:
    return live.report_of(process.manager())


def objection(patch_id: str, enable: bool) -> str:
    """Say why this rank cannot make the switch, if it cannot."""
    manager = process.manager()
    record = next((record for record in manager.snapshot() if record.id == patch_id), None)
    if record is None:
        return f"it has no patch {patch_id}"
    if record.reason == _DISABLED:
        return ""
    patch = next(patch for patch in manager.patches if patch.id == patch_id)
    if record.state not in ("applied", "pending"):
        return (
            f"only a restart can turn {patch_id} on, since it is {record.state}: {record.reason}"
            if enable
            else ""
        )
    if patch.restart and not enable:
        return (
            f"{patch_id} cannot change in a running server: {patch.restart.rstrip('.')}. "
            f"Set {patch.toggle}=0, and restart"
        )
    return ""


def switch(patch_id: str, enable: bool) -> str:
    """Return the patch's state afterwards."""
    manager = process.manager()
    record = next(record for record in manager.snapshot() if record.id == patch_id)
    if enable and record.reason == _DISABLED:
        manager.resume(patch_id)
        runtime.logger.info("ascend_patches: %s is turned on by `ascend-patches enable`.", patch_id)
    elif not enable and record.state in ("applied", "pending"):
        manager.suspend(patch_id, "disabled", _DISABLED)
        runtime.logger.info("ascend_patches: %s is %s.", patch_id, _DISABLED)
    return next(record.state for record in manager.snapshot() if record.id == patch_id)
