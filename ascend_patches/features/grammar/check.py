from collections.abc import Iterator
from types import SimpleNamespace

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


def _cases(device: torch.device) -> Iterator[Case]:
    yield Case("a grammar beside a free request", _mask_one_of_two)
    yield Case("and in the next step", _mask_one_of_two)


CHECKS = {"v1_grammar_rows": Check(_cases)}
