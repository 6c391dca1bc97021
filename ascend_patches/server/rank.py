"""What each rank answers when its engine asks, between two steps."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from ascend_patches.core import runtime
from ascend_patches.errors import PatchError
from ascend_patches.patching import audit, live, process
from ascend_patches.patching.audit import Finding
from ascend_patches.server import launcher

_DISABLED = "turned off by `ascend-patches disable`, until `enable` or a restart"
# It is loaded with a model runner, in the ranks that audit their draws.
_DRAWS = "ascend_patches.server.draws"
_has_an_engine = False


class News(NamedTuple):
    report: dict[str, Any]
    findings: list[Finding]
    # These stay out of the report, which others may read: a digest can give a token away.
    digests: dict[Any, int]


def news() -> News:
    global _has_an_engine
    _has_an_engine = True
    digests = sys.modules[_DRAWS].digests() if _DRAWS in sys.modules else {}
    return News(live.report_of(process.manager()), list(audit.findings.values()), digests)


def lost_fixes() -> dict[str, str]:
    return process.manager().refused


def suspects(cause: str) -> list[Finding]:
    """What has served, and can go with no loss but speed."""
    manager, found = process.manager(), []
    for patch, record in zip(manager.patches, manager.snapshot(), strict=True):
        if record.state == "applied" and record.calls and not patch.restart:
            found += [Finding(patch.id, True, cause)] * (record.backend == "triton")
            found += [Finding(patch.id, False, cause)] * (patch.effect == "speed")
    return found


def take_out(findings: Iterable[tuple[str, bool, str]], disagreement: str = "") -> str:
    """Return why the engine must stop, if it must."""
    manager = process.manager()
    if disagreement:
        runtime.count("mismatched", audit.RANKS)
        runtime.logger.error("ascend_patches: %s. Please report it.", disagreement)
    if _DRAWS in sys.modules:
        sys.modules[_DRAWS].forget()
    operations = {patch.id: patch.operation for patch in manager.patches}
    for patch_id, is_kernel, cause in findings:
        runtime.note_fallback(patch_id, cause)
        if is_kernel:
            runtime.demote(str(operations[patch_id]), cause)
            runtime.logger.error(
                "ascend_patches: the kernel of %s is out of service: %s.", patch_id, cause
            )
        else:
            try:
                manager.lose(patch_id, cause)
                manager.notices.raise_if_stopped()
            except PatchError as error:
                return str(error)
        audit.findings.pop((patch_id, is_kernel), None)
    return ""


def before_step(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Act on a finding where no order is needed, or none will come."""
    parallel = self.vllm_config.parallel_config
    launcher.note(parallel)
    if audit.findings:
        findings = list(audit.findings.values())
        manager = process.manager()
        fixes = {patch.id for patch in manager.patches if manager.needs(patch)}
        # Only an engine can end the requests that need a lost fix.
        loses_a_fix = any(not one.is_kernel and one.patch_id in fixes for one in findings)
        if launcher.size_of_replica(parallel) == 1 and not loses_a_fix:
            take_out(findings)
        elif not _has_an_engine:
            message = (
                f"ascend_patches stops this rank: {findings[0]}, and no engine can take it out "
                "safely. Run `ascend-patches verify`, and please report it."
            )
            runtime.logger.error("%s", message)
            # vLLM only logs an Exception, on a rank whose output it does not read.
            raise SystemExit(message)
    return original(self, *args, **kwargs)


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
