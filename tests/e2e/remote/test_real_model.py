"""With a real model and the patches on, `verify --url` can tell, and finds nothing."""

import pytest

from ascend_patches.remote.check import UNTOLD
from tests.e2e.remote.servers import Checked, having

pytestmark = [pytest.mark.matrix, pytest.mark.vllm("==0.26.*")]


def test_nothing_is_wrong_and_at_most_one_option_is_untold(tmp_path):
    with Checked(tmp_path, "async", real=True).running() as server:
        results = server.results()
    assert having(results, "wrong", "crash") == {}
    assert having(results, "refused").keys() == {"thinking_token_budget"}  # it has no parser
    assert len(having(results, UNTOLD)) <= 1
