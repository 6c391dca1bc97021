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
# Why an operation left Triton for torch, by the operation's name.
demoted: dict[str, str] = {}
on_first_use: Callable[[], None] | None = None


def configure(new_profile: Profile, *, strict_mode: bool = False) -> None:
    global profile, strict
    profile, strict = new_profile, strict_mode
    demoted.clear()


def backend_of(operation: str) -> str:
    usable = "triton" in profile.capabilities and operation not in demoted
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
