from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.features.structured_output import grammar_cases
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import (
    REPEATS,
    Case,
    Check,
    Model,
    Workload,
    assert_equal,
    assert_runs,
    float_dtypes,
)
from ascend_patches.harness.runners import runner_with, sample_tokens_until


def masked_by_the_runner(
    logits: torch.Tensor, drafts: list[int], constrained: list[int], bitmask: Any
) -> torch.Tensor:
    """Return the logits that a real runner, without a model, would sample from."""
    ids = {str(index): index for index in range(len(drafts))}
    proposed = {name: [0] * count for name, count in zip(ids, drafts, strict=True) if count}
    batch = SimpleNamespace(req_ids=list(ids), req_id_to_index=ids)
    names = list(map(str, constrained))
    return sample_tokens_until(
        "_sample",
        runner_with(input_batch=batch, device=logits.device),
        SimpleNamespace(structured_output_request_ids=names, grammar_bitmask=bitmask),
        logits=logits,
        scheduler_output=SimpleNamespace(scheduled_spec_decode_tokens=proposed),
    )[0]


def _bitmask(rows: int, vocab: int) -> Any:
    return np.random.default_rng(0).integers(-(2**31), 2**31, (rows, -(-vocab // 32)), np.int32)


def _compare_mask(vocab: int, dtype: torch.dtype, device: torch.device, repeats: int = 1) -> None:
    """The masks come in the scheduler's order, and one is for a request that is not here."""
    logits, bitmask = torch.randn(8, vocab).to(dtype), _bitmask(6, vocab)
    before = logits.to(device, copy=True)
    allowed = np.unpackbits(bitmask.view(np.uint8), 1, vocab, "little")
    for row, mask in ((6, 0), (7, 1), (1, 3), (2, 4), (3, 5)):
        logits[row, torch.from_numpy(allowed[mask] == 0)] = -torch.inf
    step = ([0, 2, 1, 1], [3, 9, 1], bitmask)
    runs = [[masked_by_the_runner(before.clone(), *step)] for _ in range(repeats)]
    # A mask computes nothing, so no rounding is allowed for.
    assert_runs(runs, [logits], ulps=0)


def _mask_cases(device: torch.device) -> Iterator[Case]:
    for dtype in float_dtypes():
        yield Case(f"odd vocabulary, {dtype}", partial(_compare_mask, 1001, dtype, device))
    yield Case(f"{scenarios.VOCAB:,} ids", partial(_compare_mask, scenarios.VOCAB, dtype, device))


def _mask_trial(model: Model) -> None:
    _compare_mask(model.vocab, model.dtype, model.device, REPEATS)


def _mask_workload(model: Model) -> Workload:
    logits = torch.zeros(16, model.vocab, dtype=model.dtype, device=model.device)
    step = (logits, [0] * 16, list(range(16)), _bitmask(16, model.vocab))
    return Workload("16 requests", partial(masked_by_the_runner, *step))


def _mask_one_of_two() -> None:
    """The second request's grammar allows token 3 alone. The runner has the logits on the host."""
    from vllm.v1.structured_output.utils import apply_grammar_bitmask

    logits = torch.zeros(2, 32)
    apply_grammar_bitmask(
        SimpleNamespace(scheduled_spec_decode_tokens={}),
        SimpleNamespace(
            structured_output_request_ids=["b"], grammar_bitmask=np.array([[1 << 3]], np.int32)
        ),
        SimpleNamespace(req_ids=["a", "b"], req_id_to_index={"a": 0, "b": 1}),
        logits,
    )
    assert_equal([row.isfinite().nonzero()[:, 0].tolist() for row in logits], [[*range(32)], [3]])


def _mid_thought(drafts: list[int]) -> tuple[Any, Any]:
    """Token 3 ends the reasoning, and the grammar then wants 0, 1 and the stop token, 2."""
    import xgrammar
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

    vocabulary = xgrammar.TokenizerInfo(["a", "b", "</s>", "x"], stop_token_ids=[2])
    compiled = xgrammar.GrammarCompiler(vocabulary, max_threads=1).compile_regex("ab")
    reasoner = SimpleNamespace(is_reasoning_end_streaming=lambda tokens, new: 3 in new)
    state = SimpleNamespace(
        grammar=XgrammarGrammar(4, xgrammar.GrammarMatcher(compiled), compiled),
        reasoning_ended=False,
        reasoner=reasoner,
    )
    manager: Any = object.__new__(StructuredOutputManager)
    speculation = SimpleNamespace(num_speculative_tokens=len(drafts))
    vars(manager).update(
        reasoner=reasoner,
        reasoner_cls=object,
        enable_in_reasoning=False,
        fill_bitmask_parallel_threshold=128,
        _full_mask=torch.tensor(-1, dtype=torch.int32),
        _grammar_bitmask=xgrammar.allocate_token_bitmask(len(drafts) + 1, 4),
        vllm_config=SimpleNamespace(
            speculative_config=speculation,
            model_config=SimpleNamespace(is_diffusion=False),
            **vars(speculation),
        ),
    )
    request = SimpleNamespace(
        request_id="0",
        use_structured_output=True,
        structured_output_request=state,
        all_token_ids=(tokens := [1, 1]),
        _all_token_ids=tokens,
        num_prompt_tokens=1,
        num_output_placeholders=0,
    )
    return manager, request


def _allowed(manager: Any, request: Any, drafts: list[int]) -> list[list[int]]:
    rows = manager.grammar_bitmask({"0": request}, ["0"], {"0": drafts})[:, 0].tolist()
    return [[token for token in range(4) if row >> token & 1] for row in rows]


def _mask_after_the_reasoning() -> None:
    drafts, free = [1, 3, 0], [0, 1, 2, 3]
    assert_equal(_allowed(*_mid_thought(drafts), drafts), [free, free, [0], [1]])


def _go_on_after_the_reasoning() -> None:
    manager, request = _mid_thought([])
    request.all_token_ids += [1, 3, 0]
    request.num_computed_tokens = len(request.all_token_ids) - 1
    assert_equal(manager.should_advance(request), False)
    assert_equal(_allowed(manager, request, []), [[1]])


def _end_while_a_step_is_scheduled() -> None:
    manager, request = _mid_thought([])
    manager.vllm_config.speculative_config = None
    request.all_token_ids += [3]
    request.num_computed_tokens, request.num_output_placeholders = len(request.all_token_ids), 1
    assert_equal(manager.should_advance(request), False)
    assert_equal(_allowed(manager, request, []), [[0]])


def _reasoning_cases(device: torch.device) -> Iterator[Case]:
    yield Case("a draft token ends the reasoning", _mask_after_the_reasoning)
    yield Case("the grammar goes on from that step", _go_on_after_the_reasoning)
    yield Case("the next step is already scheduled", _end_while_a_step_is_scheduled)


def _row_cases(device: torch.device) -> Iterator[Case]:
    yield Case("a grammar beside a free request", _mask_one_of_two)
    yield Case("and in the next step", _mask_one_of_two)


def _on_the_host(cases: grammar_cases.Cases) -> Check:
    return Check(lambda device: [Case(name, run) for name, run in cases.items()])


CHECKS = {
    "v1_grammar_mask": Check(
        _mask_cases, _mask_workload, compare=_mask_trial, when={"v1"}, release_may_serve=True
    ),
    "v1_grammar_rows": Check(_row_cases),
    "grammar_after_reasoning": Check(_reasoning_cases),
    "grammar_errors": _on_the_host(grammar_cases.ERRORS),
    "grammar_holds": _on_the_host(grammar_cases.HOLDS),
    "grammar_backends": _on_the_host(grammar_cases.BACKENDS),
}
