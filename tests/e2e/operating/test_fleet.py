"""These share one server, and the last of them break it."""

import contextlib
import itertools
import re
import subprocess
from collections import Counter
from importlib.metadata import version

import httpx
import pytest
from ascend_patches_testbed import tiny_model

from tests.e2e.operating.conftest import ROOT, RUNNER, eventually

pytestmark = pytest.mark.vllm(">=0.23,!=0.26.*")
PATCH = f"{RUNNER}_penalties"


def right_words(count):
    said = [8]
    for _ in range(count):
        logits = tiny_model.logits_after(said[-1]).astype("float32")
        for token, times in Counter(said[1:]).items():
            logits[token] -= 0.3 * times
        said.append(int(logits.argmax()))
    return said[1:]


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    return done.returncode, done.stdout + done.stderr


def test_each_fault_raises_its_alert_and_a_healthy_server_none():
    assert promtool("check", "rules", ROOT / "deploy" / "alerts.yaml")[0] == 0
    code, printed = promtool("test", "rules", ROOT / "tests/ut/fixtures/alerts_test.yaml")
    assert code == 0, printed


def test_prometheus_sees_both_ranks_on_vllms_own_port(server, prometheus):
    assert list(server.words(12)) == right_words(12)
    assert [
        x["rank"] for x in prometheus(f'ascend_patches_calls_total{{patch="{PATCH}"}} >= 12', 2)
    ] == ["0", "1"]
    assert prometheus(f'ascend_patches_state{{patch="{PATCH}",state="applied"}}', 2)
    assert prometheus(f'ascend_patches_backend{{patch="{PATCH}",backend="triton"}}', 2)
    assert prometheus(f'ascend_patches_audits_total{{patch="{PATCH}"}} >= 3', 2)
    assert prometheus("ascend_patches_token_checks_total >= 3", 2)
    assert prometheus("absent(ALERTS)", 1)
    assert server.series("up", "/metrics/") == [1, 1]
    info = prometheus("ascend_patches_info", 2)[1]
    assert (info["vllm"], info["chip"]) == (version("vllm"), "Ascend910B3")
    ours = [
        line for line in server.http.get("/metrics").text.splitlines() if "ascend_patches_" in line
    ]
    assert promtool("check", "metrics", input="\n".join([*ours, ""])) == (0, "")


def test_the_probe_passes_and_each_rank_has_logged_its_verdict(server):
    assert eventually(lambda: len(server.ranks(PATCH)) == 2)
    server.healthy_report()
    assert [rank["verdict"] for rank in server.ranks(PATCH)] == ["right; the kernel serves"] * 2
    assert server.log.read_text().count(f"self-check of {PATCH}: right") == 2


def test_a_patch_goes_off_and_on_at_one_step_on_both_ranks_under_a_request(server):
    def calls_when(state):
        def in_that_state():
            ranks = server.ranks(PATCH)
            return all(rank["state"] == state for rank in ranks) and [r["calls"] for r in ranks]

        return eventually(in_that_state)

    before, stream = calls_when("applied"), server.words(150)
    words = list(itertools.islice(stream, 3))
    assert server.command("disable", PATCH)[1]["engines"][0]["states"] == ["disabled"] * 2
    while_off = calls_when("disabled")
    words += itertools.islice(stream, while_off[0] - before[0] + 5)
    assert calls_when("disabled") == while_off
    assert server.command("enable", PATCH)[1]["engines"][0]["states"] == ["applied"] * 2
    assert [*words, *stream] == right_words(150)
    first, second = eventually(lambda: len(set(calls := calls_when("applied"))) == 1 and calls)
    assert while_off[0] < first == second < before[0] + 150


def test_a_patch_that_is_compiled_into_the_model_says_that_it_cannot_change(server):
    code, report = server.command("disable", "mrope")
    assert (code, "cannot change in a running server" in report["engines"][0]["refusal"]) == (
        1,
        True,
    )


def test_a_kernel_that_goes_wrong_in_service_is_found_taken_out_and_alerted_on(server, prometheus):
    (server.folder / "fault.1").touch()
    assert list(server.words(12)) == right_words(12)
    (alert,) = prometheus('ALERTS{alertname="AscendPatchesAuditMismatch",alertstate="firing"}', 1)
    assert (alert["patch"], alert["rank"]) == (PATCH, "1")
    assert prometheus(f'ascend_patches_backend{{patch="{PATCH}",backend="torch"}}', 2)
    assert eventually(lambda: all(r["backend"] == "torch" for r in server.ranks(PATCH)))
    assert all(rank["fallback"].endswith("(rank 1)") for rank in server.ranks(PATCH))
    assert server.command("status", "--live")[0] == 1
    assert list(server.words(12)) == right_words(12)


def test_ranks_that_draw_apart_lose_their_speed_patches_and_then_stop(server):
    request = {
        "model": "tiny",
        "prompt": [8],
        "temperature": 2,
        "top_k": 50,
        "max_tokens": 8,
        "ignore_eos": True,
    }

    def has_stopped():
        with contextlib.suppress(httpx.HTTPError):
            server.http.post("/v1/completions", json=request)
        return server.process.poll() is not None

    (server.folder / "drift.1").touch()
    assert eventually(has_stopped, 240)
    before, stopped, _ = server.log.read_text().partition("drew different tokens again")
    assert stopped
    assert len(re.findall(rf"{RUNNER}_step\b.*ranks 0 and 1 drew", before)) >= 2
