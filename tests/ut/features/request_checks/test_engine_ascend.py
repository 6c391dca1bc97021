"""The engine core checks a request only if the front end has not."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from ascend_patches.core import runtime
from ascend_patches.features.request_checks.check import submit
from tests.support.patched_host import on_patched_host

pytestmark = pytest.mark.vllm(">=0.14")


def admit(token=1, **edits):
    """Send a request over vLLM's wire. Return the checks that it took, and what the worker gets."""
    from vllm.v1.engine import EngineCoreRequest, core
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    sent = submit([1], extra_args={"theirs": 1})
    sent.prompt_token_ids = [token]
    if "ndarray" in str(EngineCoreRequest.__annotations__["prompt_token_ids"]):
        sent.prompt_token_ids = np.array([token], np.int32)  # as later releases send it
    for name, value in edits.items():
        setattr(sent.sampling_params, name, value)
    request = MsgpackDecoder(EngineCoreRequest).decode(MsgpackEncoder().encode(sent))
    assert (request.request_id, request.client_index) == (sent.request_id, 0)
    model = SimpleNamespace(
        get_vocab_size=lambda: 100,
        max_model_len=64,
        logprobs_mode="raw_logprobs",
        skip_tokenizer_init=False,
        is_multimodal_model=False,
    )
    config = SimpleNamespace(
        model_config=model,
        scheduler_config=SimpleNamespace(async_scheduling=False),
        **dict.fromkeys(("speculative_config", "lora_config", "watermark_config")),
    )
    engine = mock.Mock(vllm_config=config, request_block_hasher=None)
    before = runtime.calls["request_checks"]
    try:
        admitted, _ = core.EngineCore.preprocess_add_request(engine, request)
    except Exception as error:
        return str(error)
    return runtime.calls["request_checks"] - before, admitted.sampling_params.extra_args


def test_a_checked_request_is_not_checked_again_and_its_mark_is_gone():
    assert on_patched_host("910b", admit) == (0, {"theirs": 1})


def test_any_other_request_is_checked():
    assert on_patched_host("910b", admit, extra_args=None) == (1, None)
    stray = {"extra_args": None, "allowed_token_ids": [100]}
    assert "allowed_token_ids holds 100" in on_patched_host("910b", admit, **stray)
    assert "prompt holds 100" in on_patched_host("910b", admit, 100, extra_args=None)
    for toggle in ("request_checks", "engine_checks"):
        assert on_patched_host("910b", admit, without=[toggle], **stray) == (0, None)


def test_a_request_that_does_not_decode_fails_where_vllm_ends_it_alone():
    assert "top_p must be in" in on_patched_host("910b", admit, top_p=2.0)
    with pytest.raises(Exception, match="top_p must be in"):
        on_patched_host("910b", admit, top_p=2.0, without=["engine_checks"])
