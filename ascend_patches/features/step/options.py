"""What the host knows of a batch."""

from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]

OPERATION = "step"


class Options(NamedTuple):
    """One entry a row. A `top_k` of the vocabulary's size is no limit."""

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array

    def of_rows(self, rows: Array) -> "Options":
        return Options(*(option[rows] for option in self))


def rows_of(requests: Array, starts: Array) -> Array:
    """The rows of some requests. `starts` has each request's first row, and then the total."""
    sizes = starts[requests + 1] - starts[requests]
    return np.arange(sizes.sum()) + (starts[requests] - sizes.cumsum() + sizes).repeat(sizes)
