import pytest
import torch

from ascend_patches.features.nan_count import ops as nan_count
from tests.support.fixtures.ops import DEVICE


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_counts_nans_at_the_edges_and_no_infinities_or_padding(dtype):
    padded = torch.zeros(4, 5000, dtype=dtype, device=DEVICE)
    padded[:, 4999] = padded[0, 0] = padded[0, 4998] = padded[1] = torch.nan
    padded[2, 0], padded[2, 1] = torch.inf, -torch.inf
    counts = nan_count.count(padded[:, :4999])
    assert (counts.tolist(), counts.dtype) == ([2, 4999, 0, 0], torch.int32)


def test_no_rows_give_no_counts():
    assert nan_count.count(torch.zeros(0, 8, device=DEVICE)).shape == (0,)
