import pytest


@pytest.fixture
def server(served):
    """`served` is the test module's. A test that fails shows the errors that it left in the log."""
    start = len(served.alive().log.read_text())
    yield served
    errors = [line for line in served.log.read_text()[start:].splitlines() if "ERROR" in line]
    print(served.log, *errors[:60], sep="\n")
