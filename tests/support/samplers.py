"""The installed release's samplers as drivers, and what the patches say of themselves."""

import pytest

import ascend_patches
from ascend_patches.features.bad_words.check import V2BadWordsDriver
from ascend_patches.features.penalties.check import V2PenaltiesDriver
from ascend_patches.harness.v1 import V1DraftDriver, V1Driver

HAS_V1 = pytest.mark.vllm("<0.34")
HAS_V2_STATES = pytest.mark.vllm(">=0.17")


def _param(patch_id, driver, mark, name=None):
    return pytest.param(patch_id, driver, marks=mark, id=name or patch_id)


PENALTIES = [
    _param("v2_penalties", V2PenaltiesDriver, HAS_V2_STATES),
    _param("v1_penalties", V1Driver, HAS_V1),
    _param("v1_rejection_penalties", V1DraftDriver, HAS_V1),
]
BAD_WORDS = [
    _param("v2_bad_words", V2BadWordsDriver, HAS_V2_STATES),
    _param("v1_bad_words", V1Driver, HAS_V1),
    _param("v1_bad_words", V1DraftDriver, HAS_V1, "v1_rejection_bad_words"),
]


def record_of(patch_id):
    return next(record for record in ascend_patches.status() if record.id == patch_id)
