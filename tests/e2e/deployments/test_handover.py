"""A prefill server hands each request to a decode server, with vllm-ascend's Mooncake connector."""

import contextlib
import json

import pytest
from ascend_patches_testbed.tiny_model import text

from tests.e2e.deployments.launcher import mixes, write_model
from tests.e2e.deployments.serving import assert_operable, assert_right
from tests.e2e.operating.conftest import Server, reserved_address
from tests.e2e.requests import Request
from tests.e2e.whole.client import ask

pytestmark = [pytest.mark.matrix, pytest.mark.vllm("==0.23.*")]


def server_for(role, folder):
    server = Server(folder, ranks=1, ASCEND_PATCHES_AUDIT="0.25")
    write_model(folder / "tiny")
    sizes = {side: {"tp_size": 1, "dp_size": 1} for side in ("prefill", "decode")}
    config = {
        "kv_connector": "MooncakeConnector",
        "kv_connector_module_path": "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_connector",
        "kv_role": role,
        "kv_port": int(reserved_address().partition(":")[2]),
        "kv_connector_extra_config": sizes,
    }
    server.arguments.append(f"--kv-transfer-config={json.dumps(config)}")
    return server


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(server_for(role, tmp_path_factory.mktemp(role)).running())
            for role in ("kv_producer", "kv_consumer")
        ]


def handed_over(prefill, request):
    """What a proxy does: it asks for one token, and passes on where the KV cache lies."""
    options = {k: v for k, v in request.options.items() if k not in ("chat", "logprobs", "echo")}
    options |= {"model": "tiny", "prompt": request.prompt, "stream": False}
    options |= {"max_tokens": 1, "min_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    where = prefill.http.post("/v1/completions", json=options).raise_for_status().json()
    return Request(
        request.prompt, request.options | {"kv_transfer_params": where["kv_transfer_params"]}
    )


def tokens_received(decode):
    lines = decode.http.get("/metrics").text.splitlines()
    name = "vllm:external_prefix_cache_hits_total"
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def test_whole_answers(servers):
    prefill, decode = servers
    # No prompt's logprobs come with its KV cache.
    requests = [Request(x.prompt, x.options | {"echo": False}) for x in mixes(24)]
    requests = [handed_over(prefill, request) for request in requests]
    assert sum(bool(request.options["kv_transfer_params"]) for request in requests) > 20
    assert_right(decode, requests)
    assert tokens_received(decode) > 2 * len(requests)


def test_a_seeded_answer_is_the_same_as_on_one_server(servers):
    prefill, decode = servers
    options = {"temperature": 2, "seed": 3, "max_tokens": 8, "ignore_eos": True}
    request = Request(text(700, 701, 8), options | {"return_token_ids": True})
    split, whole = ask(decode.http, handed_over(prefill, request)), ask(prefill.http, request)
    assert (len(split.ids), split.ids) == (8, whole.ids)


def test_each_server_can_be_seen_and_switched(servers):
    for server in servers:
        assert_operable(server, ranks=1)
