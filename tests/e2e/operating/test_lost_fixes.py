"""A server never gives the release's wrong answer because it has lost a fix."""

import os

import pytest
from ascend_patches_testbed import tiny_model

from tests.e2e.operating.conftest import FAULTY, RUNNER, Server, eventually
from tests.support.relabel import NIGHTLY, relabel

# After token 8, top-p leaves token 9 alone. The 310P's V1 filter also keeps 10.
FILTERED = {"top_k": 2, "top_p": 0.6, "temperature": 1, "seed": 1, "n": 32, "max_tokens": 1}


def ask(server, **options):
    request = {"model": "tiny", "prompt": [8], "return_token_ids": True, "ignore_eos": True}
    return server.http.post("/v1/completions", json=request | options)


def tokens(answer):
    choices = answer.raise_for_status().json()["choices"]
    return {token for choice in choices for token in choice["token_ids"]}


@pytest.mark.vllm(">=0.23,!=0.26.*")
def test_a_nightly_build_whose_first_start_was_killed_serves_rightly(tmp_path):
    server = Server(tmp_path, "310p", ranks=1, program=FAULTY, ASCEND_PATCHES_STRICT="1")
    nightly = relabel(tmp_path / "nightly", NIGHTLY)
    server.env["PYTHONPATH"] = os.pathsep.join((str(nightly), server.env["PYTHONPATH"]))
    (tmp_path / "hang.0").touch()
    with server.started():
        assert eventually((tmp_path / "hanging").exists, 600)
    (tmp_path / "hang.0").unlink()
    assert list(tmp_path.rglob("*.mark"))
    with server.running():
        assert tokens(ask(server, **FILTERED)) == {9}
        assert eventually(lambda: server.command("status", "--live")[0] == 0)
        (worker,) = server.command("status", "--live")[1]["workers"]
    assert worker["versions"]["vllm_ascend"] == NIGHTLY
    fix = {"v1": "v1_top_k_top_p", "v2": "v2_bad_words_310p"}[RUNNER]
    assert {"id": fix, "state": "applied"}.items() <= next(
        patch for patch in worker["patches"] if patch["id"] == fix
    ).items()
    assert not list(tmp_path.rglob("*.mark"))


@pytest.mark.vllm(">=0.18,<0.19")
def test_the_requests_that_need_a_lost_fix_are_refused_and_the_others_served(tmp_path):
    server = Server(tmp_path, "310p", ranks=1, program=FAULTY, ASCEND_PATCHES_AUDIT="1")
    (tmp_path / "filter.0").touch()
    with server.running():
        refusal = ask(server, **FILTERED)
        assert refusal.status_code == 400
        assert "top_k with top_p cannot be served: this server has lost" in refusal.text
        assert tokens(ask(server, **FILTERED | {"top_k": 0, "top_p": 0.01})) == {9}
        assert eventually(lambda: server.ranks("v1_top_k_top_p"))[0]["state"] == "failed"
        assert server.command("status", "--live")[0] == 1
        assert "ASCEND_PATCH_V1_TOP_K_TOP_P=0" in server.log.read_text()

        # This one is lost later, when the audit finds it wrong.
        chat = {"model": "tiny", "messages": [{"role": "user", "content": tiny_model.text(8)}]}
        chat |= {"bad_words": [tiny_model.text(9)], "max_tokens": 200, "ignore_eos": True}
        assert server.http.post("/v1/chat/completions", json=chat).status_code == 200
        (tmp_path / "words.0").touch()
        assert eventually(
            lambda: server.http.post("/v1/chat/completions", json=chat).status_code == 400
        )
        assert "a request is ended: bad_words cannot be served" in server.log.read_text()
        assert tokens(ask(server, temperature=0, max_tokens=4)) == {9, 10, 11, 8}
