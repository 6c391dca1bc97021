import pytest

from tests.e2e.operating.conftest import FAULTY, RUNNER, Server, eventually
from tests.e2e.operating.test_fleet import right_words


@pytest.mark.vllm(">=0.26,<0.27")
def test_a_kernel_that_fails_its_check_on_one_rank_serves_on_neither(tmp_path):
    (tmp_path / "fault.1").touch()
    with Server(tmp_path, program=FAULTY).running() as server:
        assert list(server.words(12)) == right_words(12)
        ranks = eventually(lambda: len(found := server.ranks(f"{RUNNER}_penalties")) == 2 and found)
        assert [rank["backend"] for rank in ranks] == ["torch", "torch"]
        assert all(rank["fallback"].endswith("(rank 1)") for rank in ranks)
        assert server.command("status", "--live")[0] == 1
