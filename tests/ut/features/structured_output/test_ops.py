import numpy as np
import pytest
import torch

from ascend_patches.features.structured_output import ops
from tests.support.fixtures.ops import DEVICE


@pytest.mark.parametrize("sources", [[0, 1, 2], [-1, 2, -1, 0, -1], [1], [-1, -1]])
@pytest.mark.parametrize(("vocab", "words"), [(70, 3), (64, 2), (70, 2)])
def test_only_tokens_whose_bit_is_clear_are_banned(sources, vocab, words, mocker):
    mocker.patch.object(ops, "_CELLS", 2 * vocab)
    bitmask = np.random.default_rng(0).integers(-(2**31), 2**31, (3, words), np.int32)
    bitmask.flags.writeable = False  # as it is when it comes from another process
    padded = torch.randn(len(sources) + 1, vocab + 5).bfloat16()
    expected = padded.clone()
    for row, source in enumerate(sources):
        for token in range(min(vocab, 32 * words) if source >= 0 else 0):
            if not int(bitmask[source, token // 32]) >> token % 32 & 1:
                expected[row, token] = -torch.inf
    padded = padded.to(DEVICE)
    ops.apply(padded[:, :vocab], bitmask, sources)
    assert padded.cpu().equal(expected)
