from functools import partial

import torch

from ascend_patches.core import runtime
from ascend_patches.features.step import batches, plan, reference
from ascend_patches.features.step.columns import OPERATION
from ascend_patches.features.step.ops import logprobs, narrow, wide
from ascend_patches.harness import trials
from ascend_patches.harness.checks import Workload
from ascend_patches.harness.probe import REPEATS, Model, Probe
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver

_TIMED_REQUESTS, _TRIES = 32, 15
_NARROW = [batches.DEFAULT, {"temperature": 2.0, "top_k": 50, "min_p": 0.1}]
_WIDE = [{"temperature": 1.0, "top_p": 0.8}, {"temperature": 1.5, "min_p": 0.01}]
_answers: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}


def compare_draws(vocab: int, dtype: torch.dtype, device: torch.device) -> None:
    """Torch must give the reference's tokens for known random numbers, and kernels torch's."""
    # On a chip, many rows: a fault may be in the last bit of a few.
    rows, repeats = (2, 1) if device.type == "cpu" else (48, REPEATS)
    # Steps of an eighth make ties. The padding is a guard, which would win if it were read.
    padded = torch.full((rows, vocab + -vocab % 64), 99.0, dtype=dtype)
    padded[:, :vocab] = (batches.long_tailed(rows, vocab, torch.float32) * 8).round() / 8
    guarded = padded.to(device, copy=True)
    logits, on_device = padded[:2, :vocab], guarded[:, :vocab]
    uniforms = torch.rand(2 * rows * _TRIES, generator=torch.Generator().manual_seed(0))
    noise = uniforms.to(device)
    with_k, without = (
        batches.options_of(batches.requests_of(o, rows), vocab) for o in (_NARROW, _WIDE)
    )
    with_k = with_k._replace(top_k=with_k.top_k.clip(max=vocab))
    width = plan.width_for(int(with_k.top_k.max()), vocab)
    groups = plan.group_of(with_k, width, device), plan.group_of(without, _TRIES, device)

    def run() -> list[torch.Tensor]:
        from_few = narrow.draw(on_device, groups[0], noise[:rows], torch.int32)
        # A wrong token must fail as such, and not as an index.
        scored = logprobs.of_tokens(on_device, from_few.clamp(0, vocab - 1), 2, "raw_logprobs")
        return [from_few, wide.draw(on_device, groups[1], noise), *scored]

    with runtime.in_torch([OPERATION]):
        drawn = run()
    few, whole = (tokens[:2, None].cpu().long() for tokens in drawn[:2])
    # The reference sorts the vocabulary, so it answers once for all contenders.
    if (key := (vocab, dtype, rows)) not in _answers:
        first = torch.arange(2).numpy()
        kept = reference.probabilities(logits, without.of_rows(first), 1e-3) > 0
        _answers[key] = kept, reference.draw(logits, with_k.of_rows(first), uniforms[:2])
    if not _answers[key][0].gather(1, whole).all():
        raise AssertionError("a token is one that its row's filters drop")
    if not few.equal(_answers[key][1]):
        raise AssertionError("a token is not the one that its random number picks")
    trials.assert_repeats(run, drawn, device, ulps=1000, repeats=repeats)
    if not guarded.cpu().equal(padded):
        raise AssertionError("the logits were written to")


def _compare(make: batches.MakeDriver, model: Model) -> None:
    shape = (model.vocab, model.dtype, model.device)
    for drafts in {0, 2 * ("drafts" in model.uses)}:
        batches.compare(make, batches.NARROW, 3, drafts, *shape)
    # Penalties make the logits fp32.
    for dtype in {model.dtype, torch.float32}:
        compare_draws(model.vocab, dtype, model.device)


def _workload(make: batches.MakeDriver, model: Model) -> Workload:
    return batches.workload(make, _TIMED_REQUESTS, model.vocab, model.dtype, model.device)


PROBES = {
    patch: Probe({patch[:2]}, partial(_compare, make), partial(_workload, make), True)
    for patch, make in (("v1_step", V1Driver), ("v2_step", V2Driver), ("v2_step_310p", V2Driver))
}
