"""What the V2 patches read from vLLM alike."""

from typing import Any

import torch

from ascend_patches.features.history import slots
from ascend_patches.patching import kept


class _Warmed(set[str]):
    """Operations."""


def histories(requests: Any) -> slots.Histories:
    return slots.Histories(requests.all_token_ids.gpu, requests.total_len.gpu)


def warm_up_steps(requests: Any, operation: str) -> list[tuple[torch.Tensor, slots.Step]]:
    """Steps that compile what a real one will launch, for `requests`, a RequestState.

    Only its first sampler gets any: some models build one at every step.
    """
    # Some releases give each sampler its own view of the requests, over the same buffers.
    warmed = kept.of(requests.total_len, _Warmed)
    if operation in warmed:
        return []
    warmed.add(operation)
    device = requests.total_len.gpu.device
    steps = slots.warm_up_steps(requests.vocab_size, _logits_dtypes(), device)
    # The interpreter compiles nothing, so one step shows all that there is to find.
    return steps[:1] if device.type == "cpu" else steps


def _logits_dtypes() -> list[torch.dtype]:
    """Most releases sample in fp32; 0.26 keeps the model's own dtype."""
    from vllm.config import vllm as config

    model = getattr(config._current_vllm_config, "model_config", None)
    own = [model.dtype] if model else [torch.float16, torch.bfloat16]
    return list(dict.fromkeys([torch.float32, *own]))
