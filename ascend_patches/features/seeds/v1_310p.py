"""Fills the 310P sampler's cache of host generators, which it would keep by batch row."""

from collections.abc import Callable
from typing import Any

import torch
from vllm_ascend._310p.sample import sampler

from ascend_patches.features.seeds.host_generators import host_generator

Generators = dict[int, torch.Generator]


def random_sample(original: Callable[..., Any], probs: torch.Tensor, generators: Generators) -> Any:
    # A step with drafts comes here first too, for its bonus tokens.
    sampler._CPU_GENERATOR_CACHE_310P.update(
        {row: (host_generator(source), id(source)) for row, source in generators.items()}
    )
    return original(probs, generators)


def prepare_generators(original: Callable[..., Any], generators: Generators) -> Generators:
    return {row: host_generator(source) for row, source in generators.items()}
