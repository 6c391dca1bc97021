from collections.abc import Callable, Iterator
from functools import partial

import torch

from ascend_patches.core import runtime
from ascend_patches.features.step import batches, plan, reference
from ascend_patches.features.step.audit import of_step
from ascend_patches.features.step.columns import OPERATION
from ascend_patches.features.step.ops import logprobs, narrow, wide
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import REPEATS, Case, Check, Model, assert_runs, float_dtypes
from ascend_patches.harness.v1 import V1Driver
from ascend_patches.harness.v2 import V2Driver

_TRIES = 15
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
    assert_runs([run() for _ in range(repeats)], drawn, ulps=1000)
    if not guarded.cpu().equal(padded):
        raise AssertionError("the logits were written to")


def _cases(make: batches.MakeDriver, device: torch.device) -> Iterator[Case]:
    compare, dtype = partial(batches.compare, make), float_dtypes()[-1]
    for each in float_dtypes():
        yield Case(
            f"odd vocabulary, {each}",
            partial(compare, batches.NARROW, 3, 0, scenarios.SMALL_VOCAB, each, device),
        )
    yield Case(
        "3 draft tokens",
        partial(compare, batches.NARROW, 3, 3, scenarios.SMALL_VOCAB, dtype, device),
    )
    # Triton's interpreter would take minutes over a full batch.
    vocab = scenarios.SMALL_VOCAB if device.type == "cpu" else scenarios.VOCAB
    yield Case(f"each kind of row, {vocab:,} ids", partial(compare_draws, vocab, dtype, device))
    if device.type != "cpu":
        for drafts in (0, 3):
            name = f"256 mixed requests, {drafts} draft tokens, {vocab:,} ids"
            yield Case(name, partial(compare, batches.MIXED, 256, drafts, vocab, dtype, device))


def _trial(make: batches.MakeDriver, model: Model) -> None:
    shape = (model.vocab, model.dtype, model.device)
    for drafts in {0, 2 * ("drafts" in model.uses)}:
        batches.compare(make, batches.NARROW, 3, drafts, *shape)
    # Penalties make the logits fp32.
    for dtype in {model.dtype, torch.float32}:
        compare_draws(model.vocab, dtype, model.device)


def _check(
    runner: str, make: batches.MakeDriver, auditors: dict[str, Callable[..., object]]
) -> Check:
    return Check(
        partial(_cases, make),
        partial(batches.workload, make),
        compare=partial(_trial, make),
        when={runner},
        release_may_serve=True,
        auditors=auditors,
    )


CHECKS = {
    "v1_step": _check("v1", V1Driver, {"v1:forward": of_step, "v1:forward_with_drafts": of_step}),
    "v2_step": _check("v2", V2Driver, {"v2:call": of_step, "v2:call_with_drafts": of_step}),
    "v2_step_310p": _check(
        "v2", V2Driver, {"v2_310p:call": of_step, "v2_310p:call_with_drafts": of_step}
    ),
}
