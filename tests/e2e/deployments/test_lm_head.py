"""What goes wrong with a shared LM head without the patches. test_moe.py has it with them."""

import contextlib

import pytest
from ascend_patches_testbed.tiny_model import text

from tests.e2e.deployments.moe_servers import Deployed, Deployment
from tests.e2e.requests import Request
from tests.e2e.whole.client import ask

pytestmark = pytest.mark.matrix


@pytest.mark.vllm("==0.23.*")
def test_replicas_draw_alike_and_a_long_prompt_kills_the_idle_one(tmp_path):
    deployment = Deployment("0.23", "310p", mtp=True, replicas=2, settings="lm_head")
    server = Deployed(deployment, tmp_path)
    server.host.env |= {"ASCEND_PATCH_REPLICA_SEEDS": "0", "ASCEND_PATCH_V1_SHARED_LM_HEAD": "0"}
    options = {"temperature": 2, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    with contextlib.closing(server.alive()), server.replica(0) as first, server.replica(1) as last:
        ours, theirs = (ask(replica, Request(text(8), options)).ids for replica in (first, last))
        assert len(ours) == 8
        assert ours == theirs
        assert ask(first, Request(text(8) * 230, {"max_tokens": 2})).error.startswith("500")
    assert "in _align_tensor_and_indices" in server.log.read_text()


@pytest.mark.vllm("==0.26.*")
def test_a_start_with_enable_reduce_sample_too_is_refused(tmp_path):
    deployment = Deployment("0.26", "310p", replicas=2, settings="lm_head reduce")
    server = Deployed(deployment, tmp_path)
    with server.host.started() as host:
        assert host.process.wait(600)
    assert "Remove one of them" in server.log.read_text()
