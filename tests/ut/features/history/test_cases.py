from functools import partial

import pytest

from tests.support.cases import BadWordsCases, PenaltyCases
from tests.support.op_drivers import Lists, ListWords, Slots, SlotWords

pytestmark = pytest.mark.usefixtures("backend")


class TestPenalties(PenaltyCases):
    @pytest.fixture(params=["sparse", "dense", "watched", "plain"])
    def make(self, request, mocker):
        if request.param == "dense":
            mocker.patch("ascend_patches.features.penalties.v2_ops._SMALLEST_LIST", 0)
            return partial(Slots, sparse_share=0)
        return (
            Slots if request.param == "sparse" else partial(Lists, watched=request.param != "plain")
        )


class TestBadWords(BadWordsCases):
    @pytest.fixture(params=[SlotWords, ListWords])
    def make(self, request):
        return request.param
