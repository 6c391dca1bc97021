"""What must hold of a server in any deployment."""

from tests.e2e.operating.conftest import RUNNER, eventually
from tests.e2e.whole.client import ask_all
from tests.e2e.whole.expected import difference
from tests.e2e.whole.report import assert_no_faults

PATCH = f"{RUNNER}_penalties"


def assert_right(server, requests):
    answers = zip(requests, ask_all(server.http, requests), strict=True)
    assert_no_faults(requests, [difference(*pair, False) for pair in answers])


def shows(server, ranks, name, **labels):
    """Whether the metrics come to have a series above 0 with these labels, for each rank."""

    def count():
        # An idle engine asks its ranks once after each call, a scrape included.
        lines = server.http.get("/metrics").text.splitlines()
        wanted = [f"ascend_patches_{name}{{", *(f'{k}="{v}"' for k, v in labels.items())]
        return sum(all(x in line for x in wanted) and float(line.split()[-1]) > 0 for line in lines)

    return eventually(lambda: count() == ranks, 120)


def assert_operable(server, ranks):
    """`status --live`, the metrics and `disable` each know every rank."""
    assert eventually(lambda: len(server.ranks(PATCH)) == ranks)
    server.healthy_report()
    assert server.series("up") == [1] * ranks
    for order, state in (("disable", "disabled"), ("enable", "applied")):
        (engine,) = server.command(order, PATCH)[1]["engines"]
        assert engine["states"] == [state] * ranks, engine
        assert eventually(lambda: [x["state"] for x in server.ranks(PATCH)] == [state] * ranks)  # noqa: B023
        assert shows(server, ranks, "state", patch=PATCH, state=state)
