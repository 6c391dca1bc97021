"""Compares a few rows of some live steps with the plain reference, off the step's path.

A patch's `Check` has `auditors`, by patch function. An auditor is called in place of that
function, with the call to make, the audit's number and the target's arguments. It makes the call,
starts copying a few rows to the host, and returns a comparison for a background thread to run.
"""

import functools
import itertools
import os
import pkgutil
import queue
import threading
from collections.abc import Callable
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.core.registry.records import Patch, Symbol

Function = Callable[..., Any]
# Returns how many values differ from the reference, or None if the rows held nothing to compare.
Comparison = Callable[[], int | None]
_BACKLOG = 8


def _auditor_of(patch: Patch, symbol: Symbol) -> Function | None:
    """Found by name, since the features lie above this layer. No error here may fail a patch."""
    if not (runtime.audit_share and patch.feature.startswith("ascend_patches.features.")):
        return None
    try:
        check = pkgutil.resolve_name(f"{patch.feature}.check:CHECKS").get(patch.id)
    except Exception as error:
        _give_up(patch, error)
        return None
    return check and check.auditors.get(str(symbol).removeprefix(f"{patch.feature}."))


def audited(patch: Patch, symbol: Symbol, code: Function) -> Function:
    auditor = _auditor_of(patch, symbol)
    if auditor is None:
        return code
    steps = itertools.count()

    @functools.wraps(code)
    def sometimes_audited(original: Function, *args: Any, **kwargs: Any) -> Any:
        step, share = next(steps), runtime.audit_share
        # By count and not by chance, which would draw from somebody's generator.
        if int((step + 1) * share) == int(step * share) or _comparisons(os.getpid()).full():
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
            comparison = auditor(call, int(step * share), *args, **kwargs)
            if comparison:
                _comparisons(os.getpid()).put_nowait((patch, comparison, is_kernel))
        except Exception as error:
            if in_step:
                raise
            _give_up(patch, error)
        return results[0] if results else call()

    return sometimes_audited


@functools.cache
def _comparisons(pid: int) -> "queue.Queue[tuple[Patch, Comparison, bool]]":
    """One for each process, since a fork leaves the thread behind."""
    waiting: queue.Queue[tuple[Patch, Comparison, bool]] = queue.Queue(_BACKLOG)

    def compare_forever() -> None:
        while True:
            _compare(*waiting.get())
            waiting.task_done()

    threading.Thread(target=compare_forever, name="ascend_patches.audit", daemon=True).start()
    return waiting


def _compare(patch: Patch, comparison: Comparison, is_kernel: bool) -> None:
    try:
        wrong = comparison()
    except Exception as error:
        return _give_up(patch, error)
    if wrong:
        # The log may be read by others, so it gets no token and no logit.
        problem = f"the audit found {wrong} value(s) that differ from the reference"
        if is_kernel:
            # Both back ends give the same tokens, so the ranks need not switch together.
            runtime.demote(str(patch.operation), problem)
        runtime.note_fallback(patch.id, problem)
        runtime.count("mismatched", patch.id)
        cure = (
            "Its kernel is out of service"
            if is_kernel
            else f"Run `ascend-patches disable {patch.id}`"
        )
        runtime.logger.error(
            "ascend_patches: %s: %s. %s. Please report it.", patch.id, problem, cure
        )
    if wrong is not None:
        runtime.count("audited", patch.id)


def _give_up(patch: Patch, error: Exception) -> None:
    """An audit that fails must not take a step with it. Its message may quote a user's tokens."""
    runtime.count("errors", patch.id)
    if runtime.errors[patch.id] == 1:
        runtime.logger.warning(
            "ascend_patches: an audit of %s failed with %s.", patch.id, type(error).__name__
        )
