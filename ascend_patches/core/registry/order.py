"""Orders patches by their `after` keys. On a shared target, a later patch wraps an earlier one."""

import graphlib
import heapq
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from ascend_patches.core.registry.document import Document, Place
from ascend_patches.core.registry.records import Patch, Symbol, Target
from ascend_patches.errors import suggest


class Entry(NamedTuple):
    patch: Patch
    document: Document
    place: Place

    def fail(self, key: str, problem: str) -> NoReturn:
        self.document.fail((*self.place, key), problem)


def of_sites(entries: Sequence[Entry], built_in: Iterable[Patch]) -> list[Patch]:
    """In their files' order, except that each waits for those that it names."""
    inner = _stated(entries, [patch.id for patch in built_in])
    return [entry.patch for entry in _sorted(entries, inner)]


def of_built_in(entries: Sequence[Entry]) -> list[Patch]:
    """The place in the file orders only those that share no target, and so no chain."""
    inner = _stated(entries)
    beneath: dict[str, set[str]] = {}
    wrappers: dict[Symbol, list[tuple[Entry, Target]]] = {}
    by_id = sorted(entries, key=lambda entry: (entry.patch.effect != "speed", entry.patch.id))
    for entry in _sorted(by_id, inner):
        name = entry.patch.id
        beneath[name] = inner[name].union(*map(beneath.__getitem__, inner[name]))
        for target in entry.patch.targets:
            if target.action != "replace":  # a replacement is always innermost
                wrappers.setdefault(target.symbol, []).append((entry, target))
    for symbol, chain in wrappers.items():
        for (first, below), (second, above) in itertools.combinations(chain, 2):
            if first is second or below.code == above.code:
                continue
            # A bookkeeping hook passes every call on, so two of them may keep the order above.
            is_free = below.role == above.role == "bookkeeping"
            if not (is_free or first.patch.id in beneath[second.patch.id]):
                second.fail(
                    "after",
                    f"it and {first.patch.id} both wrap {symbol}, in no stated order. Name the "
                    "inner one under the outer one's 'after'.",
                )
            inner[second.patch.id].add(first.patch.id)
    return [entry.patch for entry in _sorted(entries, inner)]


def _stated(entries: Sequence[Entry], earlier: Collection[str] = ()) -> dict[str, set[str]]:
    inner: dict[str, set[str]] = {}
    for entry in entries:
        if entry.patch.id in inner:
            entry.fail("id", f"this id is already taken, in {entry.patch.source}. Choose another.")
        inner[entry.patch.id] = set(entry.patch.after).difference(earlier)
    for entry in entries:
        for name in sorted(inner[entry.patch.id].difference(inner)):
            hint = suggest(name, [*earlier, *inner])
            entry.fail("after", f"'after' names {name!r}, which is no patch. {hint}")
    return inner


def _sorted(entries: Sequence[Entry], inner: Mapping[str, set[str]]) -> list[Entry]:
    places = {entry.patch.id: place for place, entry in enumerate(entries)}
    graph = graphlib.TopologicalSorter({name: sorted(inner[name]) for name in places})
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        problem = f"the order is a circle: {' after '.join(circle)}. Remove one of these."
        entries[places[circle[0]]].fail("after", problem)
    ready: list[int] = []
    ordered = []
    while graph.is_active():
        for name in graph.get_ready():
            heapq.heappush(ready, places[name])
        ordered.append(entries[heapq.heappop(ready)])
        graph.done(ordered[-1].patch.id)
    return ordered
