"""What a benchmark's targets are written with. A speed-up is over the fastest peer."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

Result = dict[str, Any]
Results = Iterator[Result]


class Target(NamedTuple):
    name: str
    least: float
    figures: Callable[[list[Result]], Iterable[float]]


def speedup(least: float, benchmark: str, **shape: object) -> Target:
    wanted = {"benchmark": benchmark, **shape}.items()
    name = " ".join([benchmark, *(f"{key}={value}" for key, value in shape.items())])
    return Target(name, least, lambda rows: [r["speedup"] for r in rows if wanted <= r.items()])


def cost(figures: dict[str, float]) -> float:
    """A server overlaps the host and the device, so it pays for the slower."""
    return max(figures["host"], figures["device"])


def has_failed(result: Result) -> bool:
    return any(isinstance(figures, dict) and "error" in figures for figures in result.values())


def _headroom(results: list[Result]) -> Iterator[float]:
    """Compare our times at every two shapes that differ in one size, by 8 times or more."""
    sizes = ("requests", "history", "output", "tokens")
    timed = [result for result in results if "kernels" in result]
    for small in timed:
        for large in timed:
            differing = [
                k for k in ("benchmark", "drafts", "vocab", *sizes) if small.get(k) != large.get(k)
            ]
            if len(differing) == 1 and differing[0] in sizes:
                growth = large[differing[0]] / small[differing[0]]
                if growth >= 8:
                    yield growth * cost(small["kernels"]) / cost(large["kernels"])


LINEAR_GROWTH = Target("growth in work over growth in time", 1, _headroom)


def report(targets: Iterable[Target], results: list[Result]) -> bool:
    met = True
    for name, least, figures_of in targets:
        if figures := list(figures_of(results)):
            verdict = "met" if min(figures) >= least else "MISSED"
            met &= min(figures) >= least
            print(
                f"{verdict:6} {name}: {min(figures):.2f} at worst of {len(figures)}, target {least}"
            )
    return met
