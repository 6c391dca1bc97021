import runpy
from pathlib import Path

import pytest

from tests.e2e import results
from tests.e2e.engines import HOSTS

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "sampling_table.py"))


def test_the_page_is_made_from_the_stored_results():
    page = SCRIPT["PAGE"].read_text()
    assert SCRIPT["table"]() in page, "run: python scripts/sampling_table.py"


@pytest.mark.parametrize(
    "host", [(release, *host) for release in HOSTS for host in HOSTS[release]], ids="-".join
)
def test_every_cell_was_run_and_is_right_or_refused_with_the_package(host):
    without, patched = (results.load(results.STORED, results.Run(*host, p)) for p in (False, True))
    assert patched.keys() == without.keys() != set()
    assert {row: cell for row, cell in patched.items() if cell.keys() - {"right", "refused"}} == {}
