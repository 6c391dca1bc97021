"""What a 310P is asked to run. docs/evidence.md says what the list rests on."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ascend_patches.core import runtime
from ascend_patches.device.profiles import PROFILES
from ascend_patches.features.top_k_top_p.ops import keep_top
from ascend_patches.harness import scenarios
from tests.support.op_drivers import Lists, ListWords

CHECKED = {
    *("_to_copy", "arange", "new_full", "zeros", "index", "gather", "scatter", "masked_fill"),
    *("add", "sub", "rsub", "mul", "reciprocal", "clamp", "where", "bitwise_and", "bitwise_or"),
    *("eq", "ne", "lt", "le", "gt", "ge", "sort", "_softmax", "cumsum", "sum"),
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.dtypes = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.operators.add(operator.overloadpacket.__name__.rstrip("_"))
            self.dtypes |= {x.dtype for x in tree_leaves((args, result)) if torch.is_tensor(x)}
        return result


@pytest.mark.parametrize(
    ("make", "request_of"), [(Lists, scenarios.penalised), (ListWords, scenarios.censored)]
)
def test_a_v1_step_keeps_to_the_checked_operators_and_types(make, request_of, mocker):
    mocker.patch.object(runtime, "profile", PROFILES["310p"])
    driver = make([request_of(random.Random(seed), 99, 9, 9, 2) for seed in range(2)], 99)
    logits, k, p = torch.randn(6, 99), torch.full((6,), 5), torch.full((6,), 0.9)
    with Recorder() as recorded:
        driver.process(logits)
        driver.advance([[1], [77]])
        keep_top(driver.process(logits), k, p)
    assert "scatter" in recorded.operators
    assert recorded.operators <= CHECKED
    assert recorded.dtypes <= {torch.bool, torch.int32, torch.int64, torch.float32}
