"""The shared cases, through the installed release's own samplers and request states."""

import pytest

from tests.support.cases import BadWordsCases, PenaltyCases
from tests.support.samplers import BAD_WORDS, PENALTIES, record_of

# The V2 runner keeps its histories with these, on any chip that can run it.
RUNNERS_OWN = {"_apply_write_kernel", "_post_update_kernel"}


@pytest.fixture(params=["910b", "310p"])
def make(request, start, rules, patch_id, driver):
    start(request.param)
    launches = rules()
    yield driver
    record = record_of(patch_id)
    assert (record.state, record.calls > 0) == ("applied", True)
    assert bool({launch.kernel for launch in launches} - RUNNERS_OWN) == (request.param == "910b")


@pytest.mark.parametrize(("patch_id", "driver"), PENALTIES)
class TestPenalties(PenaltyCases):
    pass


@pytest.mark.parametrize(("patch_id", "driver"), BAD_WORDS)
class TestBadWords(BadWordsCases):
    pass
