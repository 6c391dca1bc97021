"""From every rank's trials to one choice for each patch. Pure, so all ranks reach the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

KERNEL, TORCH, RELEASE = "triton", "torch", "release"
_NAMES = {KERNEL: "the kernel", TORCH: "the torch code", RELEASE: "the release's own code"}
# A lead that is smaller than this may be noise.
_MARGIN = 1.05


@dataclass(frozen=True)
class Trial:
    problem: str = ""
    microseconds: float | None = None
    tiling: dict[str, float] = field(default_factory=dict)
    # An error may pass, such as a lack of memory, so the next start tries again.
    is_final: bool = True


# By patch, then by contender. A patch that the model never reaches has no contender.
Trials = dict[str, dict[str, Trial]]


@dataclass(frozen=True)
class Verdict:
    serves: str
    failure: str  # why a contender of ours may not serve
    text: str
    right: frozenset[str]  # the contenders of ours that passed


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
            problems = [
                f"{trial.problem} (rank {rank})" if len(ranks) > 1 else trial.problem
                for rank, trial in enumerate(each)
                if trial.problem
            ]
            times = [trial.microseconds for trial in each if trial.microseconds]
            trials[patch][name] = Trial(next(iter(problems), ""), max(times, default=None))
    return trials


def decide(trials: Trials, operations: Mapping[str, str | None]) -> dict[str, Verdict]:
    """Patches that share an operation share its back end."""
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
            name: _together([t.get(name, Trial()) for t in sharers])
            for name in own
            if name != RELEASE
        }
        serves = _fastest_right(ours)
        if serves and RELEASE in own:
            serves = _fastest_right({serves: own[serves], RELEASE: own[RELEASE]})
        failures = [
            f"{names[name]} {trial.problem}" for name, trial in ours.items() if trial.problem
        ]
        times = [f"{name} {t.microseconds:,.0f} us" for name, t in own.items() if t.microseconds]
        serves = serves or RELEASE
        outcome = f"{names[serves]} serves" + (f" ({', '.join(times)})" if times else "")
        text = f"failed: {'; '.join(failures)}; {outcome}" if failures else f"right; {outcome}"
        right = frozenset(name for name, trial in ours.items() if not trial.problem)
        verdicts[patch] = Verdict(serves, "; ".join(failures), text, right)
    return verdicts


def _together(trials: Sequence[Trial]) -> Trial:
    problem = next((trial.problem for trial in trials if trial.problem), "")
    return Trial(problem, sum(trial.microseconds or 0 for trial in trials) or None)


def _fastest_right(trials: Mapping[str, Trial]) -> str | None:
    """An earlier contender wins a tie."""
    best = None
    for name, trial in trials.items():
        if trial.problem:
            continue
        to_beat = trials[best].microseconds if best else None
        if best is None or (
            to_beat and trial.microseconds and trial.microseconds * _MARGIN < to_beat
        ):
            best = name
    return best
