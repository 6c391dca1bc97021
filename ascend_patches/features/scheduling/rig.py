"""The scheduler that an engine would build, for a model that is not there."""

import functools
from copy import copy
from types import SimpleNamespace
from typing import Any

import torch

from ascend_patches.harness.driver import call_with

_BLOCKS, _BLOCK_SIZE = 64, 128


class _PlainModel(SimpleNamespace):
    """A model's config, in which whatever is not given is off."""

    def __getattr__(self, name: str) -> None:
        return None


@functools.cache
def _empty_config() -> tuple[Any, Any]:
    """One for all, with the scheduler's defaults: vllm-ascend logs warnings for each new one."""
    from vllm.config import DeviceConfig, VllmConfig

    config = VllmConfig(device_config=DeviceConfig("cpu"))
    return config, config.scheduler_config


def make_scheduler(
    length: int = 64,
    budget: int = 64,
    runner_type: str = "generate",
    max_loras: int = 0,
    **settings: Any,
) -> Any:
    """`settings` are those of vLLM's SchedulerConfig."""
    from vllm.config import LoRAConfig
    from vllm.v1 import kv_cache_interface as cache

    config, defaults = _empty_config()
    config.scheduler_config = copy(defaults)
    config.model_config = _PlainModel(max_model_len=length, runner_type=runner_type)
    config.lora_config = LoRAConfig(max_loras=max_loras) if max_loras else None
    config.cache_config.num_gpu_blocks, config.cache_config.enable_prefix_caching = _BLOCKS, False
    vars(config.scheduler_config).update(
        {"async_scheduling": False, "max_num_batched_tokens": budget, **settings}
    )
    groups = []  # from 0.35, as for a model with no cache
    if hasattr(cache, "FullAttentionSpec"):
        sizes = {"block_size": _BLOCK_SIZE, "num_kv_heads": 1, "head_size": 1}
        groups = [
            cache.KVCacheGroupSpec(["0"], cache.FullAttentionSpec(**sizes, dtype=torch.float16))
        ]
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=cache.KVCacheConfig(_BLOCKS, [], groups),
        structured_output_manager=SimpleNamespace(
            should_advance=lambda *args, **kwargs: False, accept_tokens=lambda *args: True
        ),
        block_size=_BLOCK_SIZE,
    )


def add(scheduler: Any, name: str, length: int, **fields: Any) -> Any:
    from vllm import SamplingParams
    from vllm.v1.request import Request

    usual = {"sampling_params": SamplingParams(), "pooling_params": None, "eos_token_id": None}
    request = call_with(Request, request_id=name, prompt_token_ids=[1] * length, **usual | fields)
    scheduler.add_request(request)
    return request


def result_of(step: Any, token: int) -> Any:
    from vllm.v1.outputs import ModelRunnerOutput

    names = list(step.num_scheduled_tokens)
    return call_with(
        ModelRunnerOutput,
        req_ids=names,
        req_id_to_index={name: row for row, name in enumerate(names)},
        sampled_token_ids=[[token] for _ in names],
        logprobs=None,
        prompt_logprobs_dict={},
        pooler_output=[],
    )
