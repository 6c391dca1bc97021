"""Pairs each seeded request's generator with one on the host, for as long as the request lives."""

import weakref
from typing import Any

import torch

_pairs: dict[int, tuple[torch.Generator, torch.Generator]] = {}


def host_generator(source: torch.Generator) -> torch.Generator:
    if source.device.type == "cpu":  # the V2 runner's, which go with their slot
        return source
    if id(source) not in _pairs:
        # Holding the source keeps a later request from being given its id.
        _pairs[id(source)] = source, torch.Generator("cpu").manual_seed(source.initial_seed())
    return _pairs[id(source)][1]


def already_paired(sources: list[torch.Generator]) -> list[torch.Generator]:
    return [_pairs[id(source)][1] for source in sources if id(source) in _pairs]


def add_request(original: Any, self: Any, request: Any) -> Any:
    """The runner keeps `request` through a preemption. A generator takes no weak reference."""
    source = request.generator
    if source is not None and id(source) not in _pairs:
        host_generator(source)
        weakref.finalize(request, _pairs.pop, id(source), None)
    return original(self, request)
