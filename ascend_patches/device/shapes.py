"""What a feature's `compile_cases.py` is written with. The offline compile has no torch."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

FLOATS = ("fp32", "fp16", "bf16")
# The second is no multiple of 16 or 32, which Triton compiles apart.
VOCABULARIES = (151_936, 50_257)
# Each case has a name, a function that launches kernels, and that function's arguments.
CompileCases = Iterator[tuple[str, Callable[..., object], tuple[Any, ...]]]


class _Device(NamedTuple):
    type: str = "npu"
    index: int = 0  # type: ignore[assignment]


class Shape:
    """All that a launch reads of a contiguous tensor."""

    device = _Device()

    def __init__(self, dtype: str, *shape: int) -> None:
        self.dtype, self.shape = dtype, shape

    def stride(self, axis: Any = slice(None)) -> Any:
        return tuple(math.prod(self.shape[n + 1 :]) for n in range(len(self.shape)))[axis]

    def new_empty(self, shape: tuple[int, ...]) -> "Shape":
        return Shape(self.dtype, *shape)

    def get_device(self) -> int:
        return 0

    def data_ptr(self) -> int:
        return 0


def ints(*shape: int) -> Shape:
    return Shape("i32", *shape)


def prepared(prepare: Callable[..., Any], *state: Shape | int) -> Callable[..., object]:
    """For a launch that is made once for its tables, and then called at each step."""
    return lambda *step: prepare(*state)(*step)
