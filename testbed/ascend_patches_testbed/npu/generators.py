"""The chip's random generator, whose state is a seed and an offset.

vLLM takes a draw back by lowering the offset by 4, which a CPU generator cannot do.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_HostGenerator = torch.Generator
_OFFSET_OF_A_DRAW = 4
_WORD = 1 << 64


class Generator(_HostGenerator):
    """What `torch.Generator` becomes. A `torch.device` stands for the chip, "cpu" for the host."""

    def __new__(cls, device: Any = "cpu") -> "Generator":
        on_host = isinstance(device, str) and device == "cpu"
        return _HostGenerator.__new__(Generator if on_host else ChipGenerator)


class ChipGenerator(Generator):
    _seed = _offset = 0
    device: Any = SimpleNamespace(type="npu")

    def manual_seed(self, seed: int) -> "ChipGenerator":
        self._seed, self._offset = _HostGenerator().manual_seed(seed).initial_seed(), 0
        return self

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "ChipGenerator":
        self._offset = offset % _WORD  # as torch reads a negative one
        return self

    def get_state(self) -> torch.Tensor:
        return torch.from_numpy(np.array([self._seed, self._offset], np.uint64).view(np.uint8))

    def set_state(self, state: torch.Tensor) -> "ChipGenerator":
        self._seed, self._offset = state.numpy().view(np.uint64).tolist()
        return self

    def begin_draw(self) -> None:
        mixed = np.random.SeedSequence([self._seed, self._offset]).generate_state(1)
        _HostGenerator.manual_seed(self, int(mixed[0]))
        self.set_offset(self._offset + _OFFSET_OF_A_DRAW)


def install() -> None:
    torch.Generator = Generator
