"""The little state that the patch layer and the operations share within a process."""

import logging
from collections import Counter
from collections.abc import Callable

from ascend_patches.device.profiles import PROFILES, Profile

# vLLM configures its own logger alone; a line under another name would be lost.
logger = logging.getLogger("vllm.ascend_patches")

profile: Profile = PROFILES["cpu"]
strict = False
calls: Counter[str] = Counter()
errors: Counter[str] = Counter()
# How often each patch has come back into the step.
resumed: Counter[str] = Counter()
# Why an operation's kernel is out of service, by the operation's name.
demoted: dict[str, str] = {}
# The operations to which the self-check gave the torch back end.
passed_over: set[str] = set()
# By patch: what the self-check found, and why it fell back, if it did.
verdicts: dict[str, str] = {}
fallbacks: dict[str, str] = {}
audit_share = 0.0
audited: Counter[str] = Counter()
mismatched: Counter[str] = Counter()
on_first_use: Callable[[], None] | None = None


def configure(new_profile: Profile, *, strict_mode: bool = False) -> None:
    global profile, strict
    profile, strict = new_profile, strict_mode
    for findings in (demoted, passed_over, verdicts, fallbacks):
        findings.clear()


def backend_of(operation: str) -> str:
    usable = "triton" in profile.capabilities and not (
        operation in demoted or operation in passed_over
    )
    return "triton" if usable else "torch"


def note_use() -> None:
    global on_first_use
    if on_first_use is not None:
        callback, on_first_use = on_first_use, None
        callback()


def count_call(patch_id: str) -> None:
    calls[patch_id] += 1
    if on_first_use is not None:
        note_use()
