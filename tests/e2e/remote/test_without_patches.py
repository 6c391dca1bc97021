"""With the patches off, `verify --url` finds each fault of the table that a client can see."""

import pytest

from tests.e2e.remote import faults
from tests.e2e.remote.servers import Unpatched, forking, having


def case(setup, real):
    marks = [pytest.mark.matrix, pytest.mark.vllm(f"=={setup.release}.*")]
    name = "-".join([*setup, "real" if real else "tiny"])
    return pytest.param((setup.chip, setup.runner), setup, real, id=name, marks=marks)


CASES = [case(setup, False) for setup in dict.fromkeys(each.setup for each in faults.VISIBLE)]
CASES += [case(setup, True) for setup in faults.WITH_THE_REAL_MODEL]


@pytest.fixture(scope="module")
def parent(request, tmp_path_factory):
    with forking(tmp_path_factory.mktemp("host"), *request.param) as process:
        yield process


@pytest.mark.parametrize(("parent", "setup", "real"), CASES, indirect=["parent"])
def test_it_finds_the_faults_and_names_a_patch(tmp_path, parent, setup, real):
    missed, verdicts = faults.to_find(setup, real), {}
    # A crash hides the later probes, so the server starts again for those, as a user's would.
    while names := {name for fault in missed for name in fault.probes} - verdicts.keys():
        server = Unpatched(parent, tmp_path, setup.engine, setup.chip, setup.runner, real)
        with server.running():
            results = server.results(*names)
        print(*results.values(), sep="\n")
        ran = {name: each for name, each in results.items() if each.reason != "the run had stopped"}
        assert names & ran.keys()
        verdicts |= ran
        found = having(verdicts, "wrong", "crash")
        assert all(result.patches for result in found.values())
        missed = [fault for fault in missed if found.keys().isdisjoint(fault.probes)]
    assert list(map(str, missed)) == []
