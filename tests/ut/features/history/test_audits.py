import pytest
import torch

from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.features.history import audits
from ascend_patches.features.history.rows import HostRows


@pytest.mark.parametrize(("column", "misses"), [(2, 0), (3, 2)])
def test_a_shard_of_the_vocabulary_is_audited_by_its_own_columns(mocker, column, misses):
    """This rank has the tokens from 100, and the word ends with 102."""
    mocker.patch.object(audits, "first_token", return_value=100)
    logits = torch.zeros(1, 8)
    comparison = audits.of_v1_request(
        lambda: logits[0, column].fill_(-torch.inf),
        *(logits, HostRows([[7]]), 0, bad_words),
        bad_words=[[7, 102], [5]],
    )
    assert comparison() == misses
