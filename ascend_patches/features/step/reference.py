"""The right answer, in fp64."""

import torch
from torch import Tensor

from ascend_patches.features.filters.reference import kept_by_reference
from ascend_patches.features.step.plan import GREEDY_BELOW, Options


def probabilities(logits: Tensor, options: Options, slack: float = 0) -> Tensor:
    """Temperature, min-p, top-k and top-p, in vLLM's order. `slack` is added to top-p."""
    temperature, top_k, top_p, min_p, _ = (torch.as_tensor(o).double() for o in options)
    scaled = logits.cpu().double().masked_fill(logits.isnan().cpu(), -torch.inf)
    scaled = scaled / temperature.clamp(min=GREEDY_BELOW)[:, None]
    scaled[(scaled - scaled.amax(1, keepdim=True)).exp() < min_p[:, None]] = -torch.inf
    scaled[~kept_by_reference(scaled, top_k, top_p + slack)] = -torch.inf
    best = torch.zeros_like(scaled).scatter_(1, logits.cpu().argmax(1, keepdim=True), 1)
    return torch.where(temperature[:, None] < GREEDY_BELOW, best, scaled.softmax(1))


def draw(logits: Tensor, options: Options, uniforms: Tensor) -> Tensor:
    """The tokens `[rows, 1]` at which the probabilities, from the least up, pass `uniforms`."""
    ascending, ids = probabilities(logits, options).sort(dim=1, stable=True)
    return ids.gather(1, (ascending.cumsum(1) <= uniforms[:, None]).sum(1, keepdim=True))
