"""From logits to tokens. Both back ends take the same random numbers and give the same tokens.

batch = plan.make(options, vocab, device)
tokens = sample(logits, batch, torch.int32)
"""

import torch
from torch import Tensor

from ascend_patches.core import runtime
from ascend_patches.device.tensors import check_logits, upload
from ascend_patches.features.step.ops import logprobs, processed
from ascend_patches.features.step.ops.narrow import draw as draw_narrow
from ascend_patches.features.step.ops.wide import draw as draw_wide
from ascend_patches.features.step.plan import Plan


def uniforms_for(plan: Plan, device: torch.device) -> Tensor:
    """Draw from the generator that the release uses for requests with no seed."""
    if runtime.profile.name == "310p":
        return upload(torch.rand(plan.uniforms, dtype=torch.float32, device="cpu").numpy(), device)
    return torch.rand(plan.uniforms, dtype=torch.float32, device=device)


def sample(logits: Tensor, plan: Plan, dtype: torch.dtype, left: Tensor | None = None) -> Tensor:
    """`logits [rows, vocab]`, which stay as they are, to tokens `[rows]`.

    `left` holds the tokens of `plan.left_rows`.
    """
    check_logits(logits, plan.rows)
    uniforms = uniforms_for(plan, logits.device) if plan.narrow or plan.wide else logits
    return draw(logits, plan, uniforms, dtype, left)


def score(
    raw: Tensor, edited: Tensor, plan: Plan, tokens: Tensor, count: int, mode: str,
    left: Tensor | None = None,
) -> logprobs.Logprobs:  # fmt: skip
    """The tokens' logprobs in vLLM's `mode`. `edited` are the logits that `sample` got."""
    if mode.startswith("raw"):
        return logprobs.of_tokens(raw, tokens, count, mode)
    return processed.of_tokens(edited, plan, tokens, count, mode, left)


def draw(
    logits: Tensor, plan: Plan, uniforms: Tensor, dtype: torch.dtype, left: Tensor | None = None
) -> Tensor:
    if plan.order is None:
        if plan.narrow:
            return draw_narrow(logits, plan.narrow, uniforms, dtype)
        return (draw_wide(logits, plan.wide, uniforms) if plan.wide else logits.argmax(1)).to(dtype)
    parts = []
    if plan.narrow:
        parts.append(draw_narrow(logits, plan.narrow, uniforms[: plan.rows], dtype))
        uniforms = uniforms[plan.rows :]
    if plan.wide:
        parts.append(draw_wide(logits[plan.wide_rows], plan.wide, uniforms))
    if plan.greedy_rows is not None:
        parts.append(logits[plan.greedy_rows].argmax(1))
    if left is not None:
        parts.append(left)
    return torch.cat([part.to(dtype) for part in parts])[plan.order]
