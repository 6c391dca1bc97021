from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ascend_patches.harness.checks import Case, Check, assert_equal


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
        all_token_ids=[1, 1],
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


def _cases(device: torch.device) -> Iterator[Case]:
    yield Case("a grammar beside a free request", _mask_one_of_two)
    yield Case("and in the next step", _mask_one_of_two)


CHECKS = {"v1_grammar_rows": Check(_cases), "grammar_after_reasoning": Check(_reasoning_cases)}
