"""A worker seeds its generators for the last time at the end of its warm-up."""

import random
from typing import Any

import numpy as np
import torch

from ascend_patches.core import runtime


def warm_up(original: Any, self: Any) -> Any:
    result = original(self)
    parallel = self.vllm_config.parallel_config
    # For a dense model, vLLM sets every replica's rank to 0. The oldest release has only the rank.
    if replica := getattr(parallel, "data_parallel_index", parallel.data_parallel_rank):
        runtime.count_call("replica_seeds")
        # Not a sum, which would meet another server's if their seeds are neighbours.
        mixer: random.Random = random.Random(f"{self.model_config.seed} {replica}")
        seed = mixer.getrandbits(32)
        np.random.seed(seed)  # the V2 runner draws each request's seed from it
        torch.manual_seed(seed)  # the chip's generator too
    return result
