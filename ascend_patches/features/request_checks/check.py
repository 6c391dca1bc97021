"""Puts requests through vLLM's own `InputProcessor`, for a model of 8 tokens with no weights."""

import json
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from ascend_patches.harness.checks import Case, Check, assert_equal
from ascend_patches.harness.driver import call_with

_ARCHITECTURE = "AscendPatchesCheckForCausalLM"
_MODEL = {
    "model_type": "llama",
    "architectures": [_ARCHITECTURE],
    "vocab_size": 8,
    "eos_token_id": 2,
    "max_position_embeddings": 64,
    "torch_dtype": "float16",  # or vLLM looks for weights to learn it, on the Hub too
}


@cache
def _processor() -> Any:
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig
    from vllm.model_executor.models import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.v1.engine.input_processor import InputProcessor

    # vLLM would inspect a model of its own in a new process, which takes many seconds.
    ModelRegistry.register_model(_ARCHITECTURE, LlamaForCausalLM)
    # The model joins afterwards, so that the platform does not set itself up for it.
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_MODEL))
        config.model_config = ModelConfig(folder, skip_tokenizer_init=True, dtype="float16")
        return call_with(InputProcessor, vllm_config=config, tokenizer=None)


def submit(prompt: list[int], **options: Any) -> Any:
    from vllm import SamplingParams

    return call_with(
        _processor().process_inputs,
        request_id="0",
        prompt={"prompt_token_ids": prompt},
        params=SamplingParams(**options),
        supported_tasks=("generate",),
    )


def _expect_refusal(name: str, prompt: list[int], options: dict[str, Any]) -> None:
    try:
        submit(prompt, **options)
    except Exception as error:
        if name not in str(error):
            raise
    else:
        raise AssertionError("the request was let through")


def _expect_service() -> None:
    request = submit([0, 7], min_tokens=1, stop_token_ids=[7], seed=-5, allowed_token_ids=[0, 7])
    assert_equal(request.prompt_token_ids, [0, 7])


def _cases(device: torch.device) -> Iterator[Case]:
    table: list[tuple[str, list[int], dict[str, Any]]] = [
        ("stop_token_ids", [1], {"min_tokens": 1, "stop_token_ids": [8]}),
        ("allowed_token_ids", [1], {"allowed_token_ids": [8]}),
        ("seed", [1], {"seed": 2**64}),
        ("logprobs", [1], {"logprobs": 9}),
        ("temperature", [1], {"temperature": 1e300}),
        ("bad_words", [1], {"bad_words": ["a"]}),
    ]
    for name, prompt, options in table:
        yield Case(f"refuses {options}", partial(_expect_refusal, name, prompt, options))
    yield Case("lets a sound request through", _expect_service)


CHECKS = {"request_checks": Check(_cases)}
