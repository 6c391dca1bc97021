"""Pairs each seeded request's generator with one on the host, wherever the request moves."""

from collections import OrderedDict

import torch

# Generators take no weak references, so finished requests age out. An entry is about 5 kB.
_CAPACITY = 4096
_pairs: OrderedDict[int, tuple[torch.Generator, torch.Generator]] = OrderedDict()


def host_generator(source: torch.Generator) -> torch.Generator:
    key = id(source)
    if key not in _pairs:
        # Holding the source keeps a later request from being given its id.
        _pairs[key] = source, torch.Generator("cpu").manual_seed(source.initial_seed())
        if len(_pairs) > _CAPACITY:
            _pairs.popitem(last=False)
    _pairs.move_to_end(key)
    return _pairs[key][1]
