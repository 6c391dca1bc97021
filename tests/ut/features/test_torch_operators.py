"""What a chip is asked to run in torch. docs/evidence.md says what these rules rest on."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ascend_patches.core import runtime
from ascend_patches.core.profiles import PROFILES
from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.features.drafts.no_triton_ops import verify_at_random
from ascend_patches.features.filters.ops import keep_top
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios
from tests.support.op_drivers import Lists, ListWords, Slots, SlotWords

CHECKED = {
    *("_to_copy", "arange", "new_full", "zeros", "index", "gather", "scatter", "masked_fill"),
    *("add", "sub", "rsub", "mul", "reciprocal", "clamp", "where", "bitwise_and", "bitwise_or"),
    *("eq", "ne", "lt", "le", "gt", "ge", "sort", "_softmax", "cumsum", "sum"),
    *("amax", "fill", "copy", "scalar_tensor"),
}


def is_slow(name, data=None, where=None, *_):
    """Tell whether CANN runs this on the AI CPU, or waits for the device at each index."""
    if name.startswith("scatter"):
        widest = 47_999 if runtime.profile.name == "310p" else 800_000
        fits = data.ndim == 2 and where == 1 and data.shape[1] <= widest
        return not fits or data.dtype in (torch.int64, torch.bool)
    if name == "index_put":
        return len({index.shape for index in where}) > 1 or data.dtype == torch.int64
    return name == "index_fill"


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.dtypes, self.hazards = set(), set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            name = operator.overloadpacket.__name__.rstrip("_")
            self.operators.add(name)
            self.hazards |= {name} if is_slow(name, *args) else set()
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
    assert {"scatter", "fill"} & recorded.operators
    assert recorded.operators <= CHECKED
    assert recorded.dtypes <= {torch.bool, torch.int32, torch.int64, torch.float32}


@pytest.mark.parametrize("chip", ["310p", "910b"])
@pytest.mark.parametrize(
    ("make", "request_of", "answer"),
    [
        (Lists, scenarios.penalised, penalties),
        (Slots, scenarios.penalised, penalties),
        (ListWords, scenarios.censored, bad_words),
        (SlotWords, scenarios.censored, bad_words),
    ],
)
def test_no_write_falls_to_the_ai_cpu(chip, make, request_of, answer, mocker):
    mocker.patch.object(runtime, "profile", PROFILES[chip])
    mocker.patch.object(runtime, "backend_of", return_value="torch")
    rng = random.Random(0)
    with Recorder() as recorded:
        driver = make([request_of(rng, scenarios.VOCAB, 40, 9, 2) for _ in range(3)], 151_936)
        for _ in range(2):
            scenarios.compare(driver, answer, torch.float32, padding=64)
            driver.advance([[1], [47_104], [151_935]])
    assert {"scatter", "index_put"} & recorded.operators
    assert recorded.hazards == set()


def test_acceptance_without_triton_keeps_off_the_ai_cpu(mocker):
    mocker.patch.object(runtime, "profile", PROFILES["310p"])
    probs = torch.full((2, 151_936), 1e-6)
    with Recorder() as recorded:
        verify_at_random(torch.tensor([5, -1]), None, probs, torch.ones(2), probs)
    assert ("gather" in recorded.operators, recorded.hazards) == (True, set())


def test_each_slow_form_is_caught():
    data, index = torch.zeros(4, 4), torch.zeros(4, dtype=torch.int64)
    with Recorder() as recorded:
        data.view(-1).scatter_(0, index, 1)
        data.index_fill_(0, index, 1)
        data[index[:, None], index] = torch.ones(4, 4)
    assert recorded.hazards == {"scatter", "index_fill", "index_put"}
