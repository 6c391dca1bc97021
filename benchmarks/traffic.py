"""Real text for the requests of `ascend_patches.harness.traffic`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ascend_patches.harness.traffic import Options, Passages, made_up_text
from benchmarks.contenders import FOLDER

# Each has a tokeniser of about that size; see `prepare`.
VOCABULARIES = (32_000, 151_936, 262_144)
VOCAB = VOCABULARIES[1]


def prepared(name: str, command: str) -> Any:
    if not (FOLDER / name).exists():
        raise FileNotFoundError(f"{FOLDER / name} is missing. Run `python -m {command}` first.")
    return np.load(FOLDER / name)


@functools.cache
def text(vocab: int) -> Any:
    if vocab not in VOCABULARIES:  # a toy size
        return made_up_text(vocab)
    return prepared("text.npz", "benchmarks.prepare TEXT")[str(vocab)]


def passages(options: Sequence[Options], **shape: int) -> Passages:
    return Passages(options, text(shape["vocab"]), **shape)
