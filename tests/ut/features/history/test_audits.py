import pytest
import torch

from ascend_patches.core import runtime
from ascend_patches.core.profiles import PROFILES
from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.features.history import audits
from ascend_patches.features.history.rows import HostRows
from ascend_patches.harness import checks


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


@pytest.mark.parametrize(("chip", "wrong"), [("310p", 1), ("910b", 2)])
def test_a_ban_that_the_310p_has_saturated_is_no_mismatch(mocker, chip, wrong):
    mocker.patch.object(runtime, "profile", PROFILES[chip])
    found = torch.tensor([-65504, -20, 1], dtype=torch.float16)
    assert checks.misses(found, torch.tensor([-torch.inf, -torch.inf, 1])) == wrong
