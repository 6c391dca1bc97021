import runpy
from pathlib import Path

import pytest

from tests.e2e import results
from tests.e2e.engines import HOSTS

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "sampling_table.py"))
ALL_HOSTS = [(release, *host) for release in HOSTS for host in HOSTS[release]]


def test_the_page_is_made_from_the_stored_results():
    page = SCRIPT["PAGE"].read_text()
    assert SCRIPT["table"]() in page, "run: python scripts/sampling_table.py"


def unnamed_refusals(host, patched):
    return [cell for cell, number in SCRIPT["refusals_in"](host, patched).items() if not number]


@pytest.mark.parametrize("host", ALL_HOSTS, ids="-".join)
def test_every_cell_was_run_and_is_right_or_a_named_refusal_with_the_package(host):
    without, patched = (results.load(results.STORED, results.Run(*host, p)) for p in (False, True))
    assert patched.keys() == without.keys() != set()
    assert {row: cell for row, cell in patched.items() if cell.keys() - {"right", "refused"}} == {}
    assert unnamed_refusals("-".join(host), patched) == []


def test_a_refusal_that_is_not_named_is_no_pass():
    cells = {"thinking_token_budget": {"refused": ["async", "sync"]}, "min_p": {"right": ["sync"]}}
    assert unnamed_refusals("0.23-910b-v1", cells) == [("thinking_token_budget", "async")]


def test_the_list_names_no_refusal_that_is_gone():
    stored = {"-".join(h): results.load(results.STORED, results.Run(*h, True)) for h in ALL_HOSTS}
    met = {n for host in stored for n in SCRIPT["refusals_in"](host, stored[host]).values()}
    assert met == set(range(1, len(SCRIPT["REFUSALS"]) + 1))
