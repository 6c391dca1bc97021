"""From every rank's trials to one choice for each patch. Pure, so all ranks reach the same."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

KERNEL, TORCH, RELEASE = "triton", "torch", "release"
_NAMES = {KERNEL: "the kernel", TORCH: "the torch code", RELEASE: "the release's own code"}
WRONG = "gives wrong results"
# A lead that is smaller than this may be noise.
_MARGIN = 1.05


@dataclass(frozen=True)
class Trial:
    problem: str = ""
    microseconds: float | None = None
    tiling: dict[str, float] = field(default_factory=dict)
    # An error may pass, so the next start tries again.
    is_final: bool = True
    # The trial itself lacked memory, so nothing was learnt of the code.
    is_void: bool = False


# By patch, then by contender. A patch that the model never reaches has no contender.
Trials = dict[str, dict[str, Trial]]


@dataclass(frozen=True)
class Verdict:
    serves: str  # empty if nothing may
    failure: str  # why a contender of ours may not serve
    text: str
    right: frozenset[str]  # the contenders of ours that passed
    is_wrong: bool  # some contender gave a wrong result, and not only an error


def combined(ranks: Sequence[Trials]) -> Trials:
    """A contender is right if it is right on every rank, and as slow as on the slowest."""
    trials: Trials = {}
    for patch in dict.fromkeys(patch for rank in ranks for patch in rank):
        its = [rank.get(patch) for rank in ranks]
        if None in its and not any(its):  # nothing to try, but it must be on all ranks or on none
            its = [None if own is None else {TORCH: Trial()} for own in its]
        trials[patch] = {}
        for name in dict.fromkeys(name for own in its for name in own or {}):
            each = [(own or {}).get(name, Trial("is not available")) for own in its]
            if len(ranks) > 1:
                each = [
                    replace(trial, problem=trial.problem and f"{trial.problem} (rank {rank})")
                    for rank, trial in enumerate(each)
                ]
            trials[patch][name] = _together(each, max)
    return trials


def decide(
    trials: Trials, operations: Mapping[str, str | None], fixes: Collection[str] = ()
) -> dict[str, Verdict]:
    """Patches that share an operation share its back end.

    Under `fixes` are those without which the release is known to be wrong.
    """
    verdicts = {}
    for patch, own in trials.items():
        if not own:
            continue
        names = _NAMES if operations.get(patch) else {**_NAMES, TORCH: "the patch"}
        operation = operations.get(patch) or patch
        sharers = [
            t for other, t in trials.items() if t and (operations.get(other) or other) == operation
        ]
        ours = {
            name: _together([t.get(name, Trial()) for t in sharers], sum)
            for name in own
            if name != RELEASE
        }
        serves = _fastest_right(ours)
        if RELEASE in own:
            best = {serves: own.get(serves, Trial())} if serves else {}
            serves = _fastest_right({**best, RELEASE: own[RELEASE]})
        if not serves and patch not in fixes:
            serves = RELEASE
        elif not serves and ours.get(TORCH, Trial()).is_void:
            serves = TORCH  # untried is better than known to be wrong
        failures = [
            f"{names[name]} {trial.problem}" for name, trial in ours.items() if trial.problem
        ]
        times = [f"{name} {t.microseconds:,.0f} us" for name, t in own.items() if t.microseconds]
        outcome = f"{names[serves]} serves" if serves else "no code can serve"
        outcome += f" ({', '.join(times)})" if times else ""
        text = f"failed: {'; '.join(failures)}; {outcome}" if failures else f"right; {outcome}"
        right = frozenset(name for name, trial in ours.items() if not trial.problem)
        is_wrong = any(trial.problem.startswith(WRONG) for trial in ours.values())
        verdicts[patch] = Verdict(serves, "; ".join(failures), text, right, is_wrong)
    return verdicts


def _together(trials: Sequence[Trial], total: Callable[[Iterable[float]], float]) -> Trial:
    worst = max(trials, key=lambda trial: (bool(trial.problem), not trial.is_void))
    return replace(worst, microseconds=total(t.microseconds or 0 for t in trials) or None)


def _fastest_right(trials: Mapping[str, Trial]) -> str:
    """An earlier contender wins a tie."""
    best = ""
    for name, trial in trials.items():
        if trial.problem:
            continue
        to_beat = trials[best].microseconds if best else None
        if not best or (to_beat and trial.microseconds and trial.microseconds * _MARGIN < to_beat):
            best = name
    return best
