import re
from pathlib import Path

import pytest

from ascend_patches.core.registry import loader
from ascend_patches.remote.catalogue import PROBES
from ascend_patches.remote.fixes import patches_for
from tests.e2e.remote import faults
from tests.e2e.remote.breaks import BREAKS

DOCS = Path(__file__).parents[3] / "docs"
NAMES = [probe.name for probe in PROBES]


def test_each_option_of_the_table_has_a_probe_or_is_named_as_out_of_reach():
    table = (DOCS / "sampling-options.md").read_text().partition("<!-- end -->")[0]
    options = set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE))
    limits = (DOCS / "checking-a-server.md").read_text().partition("## Limits")[2]
    assert len(options) > 20
    assert [option for option in options - set(NAMES) if f"`{option}`" not in limits] == []


def test_each_probe_is_shown_a_fault():
    """The mode has a test of its own, and a watermark cannot be judged."""
    assert set(NAMES) - BREAKS.keys() == {"logprobs_mode", "watermarking"}


def test_a_probe_runs_after_those_that_it_needs_and_names_real_patches():
    for place, probe in enumerate(PROBES):
        assert set(probe.needs) <= set(NAMES[:place])
        assert set(probe.patches) <= {patch.id for patch in loader.load()}


def test_the_options_that_kill_an_engine_in_the_table_go_last():
    table = (DOCS / "sampling-options.md").read_text()
    killers = set(re.findall(r"^\| `(\w+)`.*\*\*crash", table, re.MULTILINE)) & set(NAMES)
    first = min(map(NAMES.index, killers))
    use_killers = {"top_k_with_top_p", "seed", "logprobs_mode", "mixes", "isolation"}
    assert set(NAMES[first:-1]) - killers <= use_killers
    assert NAMES[-1] == "odd_requests"


@pytest.mark.parametrize(
    ("options", "vllm", "patch", "is_named"),
    [
        (["allowed_token_ids"], "0.23.0+empty", "v1_allowed_tokens", True),
        (["allowed_token_ids"], "0.35.0", "v1_allowed_tokens", False),
        (["prompt_logprobs"], "0.35.0", "v2_logprobs_310p", True),
        (["prompt_logprobs"], "0.23.0", "v2_logprobs_310p", False),
        (["top_k", "top_p"], "0.26.0", "v1_top_k_top_p", True),
        (["top_k"], "0.26.0", "v1_top_k_top_p", False),
        *((["min_p"], label, "draft_options", True) for label in (None, "dev", "0.1.dev1")),
    ],
)
def test_the_registry_says_which_patch_fixes_an_option_on_a_release(options, vllm, patch, is_named):
    assert (patch in patches_for(options, (), vllm)) == is_named


def test_each_fault_of_the_table_has_a_probe_or_a_reason_for_none():
    assert [str(each) for each in faults.VISIBLE if not set(each.probes) <= set(NAMES)] == []
    reasons = {each.look_up(faults.UNSEEN) for each in faults.IN_THE_TABLE}
    assert reasons == {None, *faults.UNSEEN.values()}


def test_each_faulty_row_is_shown_with_the_real_model():
    real = [faults.to_find(setup, real=True) for setup in faults.WITH_THE_REAL_MODEL]
    assert all(real)
    shown = {fault.row for each in real for fault in each}
    possible = {f.row for f in faults.VISIBLE if not f.look_up(faults.ONLY_WITH_THE_TINY_MODEL)}
    assert possible - shown == set()
