"""Constructs that compile for Ascend, and are known to hang or to be wrong on the chip.

docs/architecture.md gives the source of each.
"""

import re
from collections.abc import Callable
from typing import NamedTuple


class Hazard(NamedTuple):
    effect: str
    is_in: Callable


def _reductions(ir):
    """Yield the operands' count, shape and element type of each reduction."""
    for operands, tile in re.findall(
        r'(?s)"tt\.reduce"\((.*?)\).*?\}\) : \(tensor<(\w+)>', ir.ttir
    ):
        *shape, element = tile.split("x")
        yield operands.count("%"), list(map(int, shape)), element


def _uses_an_atomics_result(ir):
    results = re.findall(r"(%\w+) = tt\.atomic_", ir.ttir)
    # A name is used again only once its block has closed, and then it is defined anew.
    return any(
        re.search(rf"(?s){name} = tt\.atomic_(?:(?!{name} = ).)*{name}\b(?! = )", ir.ttir)
        for name in results
    )


HAZARDS = {
    "lock": Hazard(
        "an atomic other than add takes a lock, which deadlocks on CANN 8.5",
        lambda ir: "hivm.hir.sync_block_lock" in ir.hivm,
    ),
    "atomic_result": Hazard("an atomic returns one value to eight lanes", _uses_an_atomics_result),
    "scan": Hazard(
        "tl.cumsum gives garbage on A2, and traps the vector core on A3",
        lambda ir: "tt.scan" in ir.ttir,
    ),
    "argmax": Hazard(
        "a maximum with its index is miscompiled when the compiler merges programs",
        lambda ir: any(operands > 1 for operands, _, _ in _reductions(ir)),
    ),
    "boolean_reduction": Hazard(
        "a sum of booleans is a boolean",
        lambda ir: any(element == "i1" for _, _, element in _reductions(ir)),
    ),
    "narrow_reduction": Hazard(
        "a reduction drops lanes on A5 if the tile's last axis is under 8",
        lambda ir: any(shape[-1] < 8 for _, shape, _ in _reductions(ir)),
    ),
    "3d_reduction": Hazard(
        "a reduction of three axes can take the wrong one on A2",
        lambda ir: any(len(shape) > 2 for _, shape, _ in _reductions(ir)),
    ),
}


def hazards_in(ir):
    return [hazard.effect for hazard in HAZARDS.values() if hazard.is_in(ir)]
