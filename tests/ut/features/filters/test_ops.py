import pytest
import torch

from ascend_patches.features.filters.ops import keep_top
from ascend_patches.features.filters.reference import kept_by_reference

PROBABILITIES = [0.1, 0.4, 0.05, 0.3, 0.15]


def kept(logits, k=None, p=None):
    k, p = (None if value is None else torch.tensor([value]) for value in (k, p))
    return keep_top(logits[None].clone(), k, p)[0].isfinite().nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("k", "p", "expected"),
    [
        (None, None, [0, 1, 2, 3, 4]),
        (5, 1.0, [0, 1, 2, 3, 4]),
        (2, None, [1, 3]),
        (None, 0.5, [1, 3]),
        (2, 0.5, [1]),  # 0.4 is more than half of the 0.7 that top-k leaves
        (None, 1e-9, [1]),
    ],
)
def test_top_p_is_measured_on_what_top_k_kept(k, p, expected):
    assert kept(torch.tensor(PROBABILITIES).log(), k, p) == expected


def test_top_k_keeps_its_ties_and_banned_tokens_stay_banned():
    logits = torch.tensor([1.0, -torch.inf, 1.0, 0.0], dtype=torch.bfloat16)
    assert kept(logits, k=1) == [0, 2]
    assert kept(logits, k=4, p=1.0) == [0, 2, 3]


def test_top_p_keeps_one_of_two_equal_tokens_if_one_is_enough():
    assert kept(torch.tensor([20.0, 20, 1, 0]), p=0.01) == [1]


@pytest.mark.parametrize(("odd", "expected"), [(torch.nan, [62, 63]), (torch.inf, [7])])
def test_one_odd_logit_does_not_switch_the_filter_off(odd, expected):
    logits = torch.arange(64.0) / 2
    logits[7] = odd
    filtered = keep_top(logits[None], torch.tensor([5]), torch.tensor([0.5]))[0]
    assert (filtered != -torch.inf).nonzero()[:, 0].tolist() == expected


@pytest.mark.parametrize("step", [2**-20, 0.5], ids=["distinct", "many ties"])
def test_each_row_follows_its_own_settings(step):
    logits, k, p = torch.randn(64, 100) * 2, torch.randint(1, 101, (64,)), torch.rand(64)
    logits = (logits / step).round() * step
    expected = logits.masked_fill(~kept_by_reference(logits, k, p), -torch.inf)
    assert torch.equal(keep_top(logits, k, p), expected)
