"""The little state that the patch layer and the operations share within a process.

Any module may read it. Only the functions here change it.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from ascend_patches.core.profiles import PROFILES, Profile

# vLLM configures its own logger alone; a line under another name would be lost.
logger = logging.getLogger("vllm.ascend_patches")

profile: Profile = PROFILES["cpu"]
strict = False
audit_share = 0.0
is_on_trial = False
# The operations to which the self-check gave the torch back end. All ranks have the same.
passed_over: frozenset[str] = frozenset()
_on_first_use: Callable[[], None] | None = None

_counts: dict[str, Counter[str]] = {
    event: Counter() for event in ("calls", "errors", "resumed", "audited", "mismatched")
}
_calls = _counts["calls"]
# By patch. `resumed` is how often it has come back into the step.
calls, errors, resumed, audited, mismatched = map(MappingProxyType, _counts.values())

_handed_back: Counter[tuple[str, str]] = Counter()
# By patch and reason: the steps that it left to the release. They are not among its `calls`.
handed_back = MappingProxyType(_handed_back)
empty_rows = 0  # of logits that had no token to draw

_demoted: dict[str, str] = {}
_verdicts: dict[str, str] = {}
_fallbacks: dict[str, str] = {}
# By operation: why this rank's kernel is out of service.
demoted = MappingProxyType(_demoted)
# By patch: what the self-check found, and why it fell back, if it did.
verdicts, fallbacks = MappingProxyType(_verdicts), MappingProxyType(_fallbacks)


def configure(new_profile: Profile, *, strict_mode: bool = False, audit: float = 0.0) -> None:
    """Forget what was found on another profile."""
    global profile, strict, audit_share, passed_over
    profile, strict, audit_share, passed_over = new_profile, strict_mode, audit, frozenset()
    for findings in (_demoted, _verdicts, _fallbacks):
        findings.clear()


def retile(**measured: Any) -> None:
    global profile
    profile = replace(profile, tiling=replace(profile.tiling, **measured))


def backend_of(operation: str) -> str:
    is_out = operation in _demoted or operation in passed_over
    return "triton" if "triton" in profile.capabilities and not is_out else "torch"


def pass_over(operations: Iterable[str]) -> None:
    global passed_over
    passed_over = frozenset(operations)


def demote(operation: str, fault: str) -> None:
    _demoted[operation] = fault


def note_verdict(patch_id: str, verdict: str) -> None:
    _verdicts[patch_id] = verdict


def note_fallback(patch_id: str, cause: str) -> None:
    _fallbacks[patch_id] = cause


def count(event: str, *patch_ids: str) -> None:
    _counts[event].update(patch_ids)


def count_call(patch_id: str) -> None:
    _calls[patch_id] += 1
    if _on_first_use is not None:
        note_use()


def hand_back(patch_id: str, reason: str) -> None:
    _handed_back[patch_id, reason] += 1
    note_use()


def count_empty_rows(rows: int) -> None:
    global empty_rows
    empty_rows += rows


def forget_counts() -> None:
    global empty_rows
    empty_rows = 0
    _handed_back.clear()
    for counter in _counts.values():
        counter.clear()


def on_first_use(callback: Callable[[], None] | None) -> None:
    global _on_first_use
    _on_first_use = callback


def note_use() -> None:
    if callback := _on_first_use:
        on_first_use(None)
        callback()


@contextmanager
def in_torch(operations: Iterable[str]) -> Iterator[None]:
    """Give these operations the torch back end for a while."""
    added = set(operations) - _demoted.keys()
    _demoted.update(dict.fromkeys(added, ""))
    try:
        yield
    finally:
        for operation in added:
            _demoted.pop(operation, None)


@contextmanager
def on_trial() -> Iterator[None]:
    """Count calls from zero, let no kernel fall back, log nothing, and leave no trace."""
    global profile, strict, is_on_trial, _on_first_use
    settings = profile, strict, is_on_trial, _on_first_use, logger.disabled
    tables: list[dict[Any, Any]] = [_demoted, _calls, _counts["errors"], _handed_back]
    contents = [dict(table) for table in tables]
    strict, is_on_trial, _on_first_use, logger.disabled = True, True, None, True
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        profile, strict, is_on_trial, _on_first_use, logger.disabled = settings
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
