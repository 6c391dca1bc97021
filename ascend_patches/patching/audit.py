"""Compares a few rows of some live steps with the plain reference, off the step's path.

A patch's `Check` has `auditors`, by patch function. An auditor is called in place of that
function, with the call to make, the audit's number and the target's arguments. It makes the call,
starts copying a few rows to the host, and returns a comparison for a background thread to run.
What that finds waits in `findings`, since the ranks must all act on it at the same step.
"""

import functools
import itertools
import os
import pkgutil
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ascend_patches.core import runtime
from ascend_patches.core.registry.records import Patch, Symbol

Function = Callable[..., Any]
# Returns how many values differ from the reference, or None if the rows held nothing to compare.
Comparison = Callable[[], int | None]
# What the comparison of the ranks' tokens is counted under.
RANKS = "rank_audit"
_BACKLOG = 8


class Finding(NamedTuple):
    patch_id: str
    is_kernel: bool  # or else the patch's torch code
    cause: str

    def __str__(self) -> str:
        return f"{self.patch_id}: {self.cause}"


# By patch, and whether its kernel is to blame.
findings: dict[tuple[str, bool], Finding] = {}


def _auditor_of(patch: Patch, symbol: Symbol) -> Function | None:
    """Found by name, since the features lie above this layer. No error here may fail a patch."""
    if not (runtime.audit_share and patch.feature.startswith("ascend_patches.features.")):
        return None
    try:
        check = pkgutil.resolve_name(f"{patch.feature}.check:CHECKS").get(patch.id)
    except Exception as error:
        give_up(patch.id, error)
        return None
    return check and check.auditors.get(str(symbol).removeprefix(f"{patch.feature}."))


def audited(patch: Patch, symbol: Symbol, code: Function) -> Function:
    auditor = _auditor_of(patch, symbol)
    if auditor is None:
        return code
    steps = itertools.count()

    @functools.wraps(code)
    def sometimes_audited(original: Function, *args: Any, **kwargs: Any) -> Any:
        if not is_due(step := next(steps)):
            return code(original, *args, **kwargs)
        results, in_step = [], False
        # By the time of the comparison, an earlier one may have taken the kernel out.
        is_kernel = bool(patch.operation and runtime.backend_of(patch.operation) == "triton")

        def call() -> Any:
            nonlocal in_step
            in_step = True
            results.append(code(original, *args, **kwargs))
            in_step = False
            return results[0]

        try:
            comparison = auditor(call, int(step * runtime.audit_share), *args, **kwargs)
            if comparison:
                in_background(patch.id, functools.partial(_judge, patch.id, is_kernel, comparison))
        except Exception as error:
            if in_step:
                raise
            give_up(patch.id, error)
        return results[0] if results else call()

    return sometimes_audited


def is_due(step: int) -> bool:
    # By count and not by chance, which would draw from somebody's generator.
    share = runtime.audit_share
    if int((step + 1) * share) == int(step * share):
        return False
    if runtime.is_on_trial or _comparisons(os.getpid()).full():
        return False
    # A graph would repeat the copies at each replay, and its event cannot be waited for.
    devices = filter(None, map(sys.modules.get, ("torch_npu.npu", "torch.cuda")))
    return not any(each.is_initialized() and each.is_current_stream_capturing() for each in devices)


def in_background(name: str, work: Callable[[], object]) -> None:
    # The audit of a patch inside this one may have taken the last place.
    with suppress(queue.Full):
        _comparisons(os.getpid()).put_nowait((name, work))


def give_up(name: str, error: Exception) -> None:
    """An audit that fails must not take a step with it. Its message may quote a user's tokens."""
    runtime.count("errors", name)
    if runtime.errors[name] == 1:
        runtime.logger.warning(
            "ascend_patches: an audit of %s failed with %s.", name, type(error).__name__
        )


@functools.cache
def _comparisons(pid: int) -> "queue.Queue[tuple[str, Callable[[], object]]]":
    """One for each process, since a fork leaves the thread behind."""
    waiting: queue.Queue[tuple[str, Callable[[], object]]] = queue.Queue(_BACKLOG)

    def compare_forever() -> None:
        while True:
            name, work = waiting.get()
            try:
                work()
            except Exception as error:
                give_up(name, error)
            del work  # with its copies
            waiting.task_done()

    threading.Thread(target=compare_forever, name="ascend_patches.audit", daemon=True).start()
    return waiting


def _judge(patch_id: str, is_kernel: bool, comparison: Comparison) -> None:
    wrong = comparison()
    if wrong:
        # The log may be read by others, so it gets no token and no logit.
        cause = f"the audit found {wrong} value(s) that differ from the reference"
        findings[patch_id, is_kernel] = finding = Finding(patch_id, is_kernel, cause)
        runtime.note_fallback(patch_id, cause)
        runtime.count("mismatched", patch_id)
        runtime.logger.error("ascend_patches: %s. Please report it.", finding)
    if wrong is not None:
        runtime.count("audited", patch_id)
