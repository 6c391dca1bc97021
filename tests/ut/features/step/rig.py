"""A step with no vLLM around it, on the back end that serves."""

import numpy as np
import torch

from ascend_patches.features.step import audit, columns, rows, with_torch
from ascend_patches.features.step.options import Options
from ascend_patches.features.step.with_kernels import KernelRows, Marks
from ascend_patches.features.step.with_torch import TorchRows
from tests.support.fixtures.ops import DEVICE

# Just long enough for the kernels, and no multiple of any block.
VOCAB = 4203


def options_of(kinds, vocab=VOCAB):
    """Each kind is a temperature, a top-k, a top-p and a min-p."""
    temperature, top_k, top_p, min_p = np.float32([(t, k or vocab, p, m) for t, k, p, m in kinds]).T
    return Options(temperature.copy(), top_k.astype(np.int32), top_p.copy(), min_p.copy())


def tied(count, vocab=VOCAB, seed=0):
    """A long tail in steps of a quarter, so that many logits tie."""
    ranks = torch.rand(count, vocab, generator=torch.Generator().manual_seed(seed)).argsort(1)
    return (-5 * ranks.log1p()).round() / 4


def rows_for(logits, options, seeded=None, scored=True, uniforms=None):
    """`uniforms [rows]` are the first random numbers, or else torch's generator gives them."""
    logits, count = logits.to(DEVICE), len(logits)
    if not rows.uses_kernels(logits.shape[1]):

        def noise(size):
            numbers = with_torch.host_uniforms(size).reshape(2, count, -1)
            if uniforms is not None:
                numbers[0, :, 0] = uniforms
            return numbers.ravel()

        return TorchRows(logits, logits, torch.int32, noise, options, seeded, scored)
    table, by_request = torch.rand(count, columns.WIDTH), np.zeros(count, np.int32)
    by_request[scored] = 1
    if uniforms is not None:
        table[:, columns.FIRST] = torch.as_tensor(uniforms)
    marks = Marks().renewed(by_request, seeded, DEVICE)
    drawn = KernelRows(
        logits, table.to(DEVICE), torch.int32, marks, lambda: options, seeded, scored
    )
    tensors = [torch.from_numpy(option).to(DEVICE) for option in options]
    absent = (*[drawn.table] * 3, drawn.spare, drawn.spare)
    drawn.describe("describe_v1", count, *tensors, *absent, more=(15, logits.shape[1]))
    return drawn


def best_of(filtered, _):
    return filtered.argmax(1)


def sample(logits, options, count=None, mode="raw_logprobs", seed=0, **more):
    """Return the tokens, the logprobs, and the rows that the audit objects to."""
    torch.manual_seed(seed)
    drawn = rows_for(logits, options, **more)
    with audit.watched() as judges:
        tokens, found = rows.sample(drawn, best_of, count, mode)

    def objections():
        return [row for row in range(len(logits)) if judges[0](row)()]

    return tokens.cpu().long(), found and [part.cpu() for part in found], objections
