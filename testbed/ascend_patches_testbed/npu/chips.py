"""What each chip answers when it is asked about itself."""

from typing import NamedTuple


class Chip(NamedTuple):
    name: str
    soc_version: int
    build_family: str  # as vllm-ascend's `_build_info` spells it
    cube_cores: int
    vector_cores: int
    memory: int


CHIPS = {
    "910b": Chip("Ascend910B3", 223, "A2", 20, 40, 64 << 30),
    "910c": Chip("Ascend910_9391", 250, "A3", 24, 48, 64 << 30),
    "310p": Chip("Ascend310P3", 202, "_310P", 8, 7, 21 << 30),
}
