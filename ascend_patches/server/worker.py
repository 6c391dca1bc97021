"""The moment at which a worker has chosen its device, and has yet to build its model runner."""

import sys
from datetime import timedelta
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import parallel_state

from ascend_patches.errors import PatchError, summarise
from ascend_patches.harness.checks import Model
from ascend_patches.patching import process
from ascend_patches.self_check import run
from ascend_patches.self_check.verdicts import Trials

# The ranks have just set their groups up together.
_ARRIVAL = timedelta(minutes=5)


def read_the_chip(original: Any, *args: Any, **kwargs: Any) -> Any:
    process.manager().read_the_chip()
    process.manager().notices.raise_if_stopped()
    return original(*args, **kwargs)


def check(original: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(device, *args, **kwargs)
    config, groups = get_current_vllm_config(), _groups_that_sample_alike()
    for group in groups:
        _wait_for_all(group)

    def gather(own: Trials) -> list[Trials]:
        gathered = [own]
        for group in groups:
            parts: list[Any] = [None] * torch.distributed.get_world_size(group)
            torch.distributed.all_gather_object(parts, gathered, group=group)
            gathered = [trials for part in parts for trials in part]
        return gathered

    run.at_start(process.manager(), _model(config, torch.zeros(0, device=device).device), gather)
    return result


def _groups_that_sample_alike() -> list[Any]:
    groups = [parallel_state.get_tp_group(), getattr(parallel_state, "_PCP", None)]
    # Replicas that share an LM head would hang if only some had the patch for its calls.
    groups.append(getattr(sys.modules.get("vllm_ascend.distributed.parallel_state"), "_LMTP", None))
    return [group.cpu_group for group in groups if group and group.world_size > 1]


def _wait_for_all(group: Any) -> None:
    try:
        torch.distributed.monitored_barrier(group, _ARRIVAL)
    except RuntimeError as error:
        raise PatchError(
            f"a rank did not come to the self-check ({summarise(error)}). Install ascend_patches "
            "on every node, with the same settings."
        ) from error


def _model(config: Any, device: torch.device) -> Model:
    model = config.model_config
    is_v2 = getattr(config, "use_v2_model_runner", None)
    if is_v2 is None:  # the oldest releases have only the variable, and the newest only V2
        is_v2 = getattr(envs, "VLLM_USE_V2_MODEL_RUNNER", True)
    samples = model.runner_type == "generate"
    text = model.hf_text_config
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    sections = tuple(rope.get("mrope_section") or ())
    uses = {
        "v1": samples and not is_v2,
        "v2": samples and is_v2,
        "drafts": config.speculative_config,
        "mrope": len(sections) == 3,
        "nans": envs.VLLM_COMPUTE_NANS_IN_LOGITS,
    }
    heads = (model.get_num_attention_heads, model.get_num_kv_heads)
    rotary = (
        (
            model.get_head_size(),
            sections,
            bool(rope.get("mrope_interleaved")),
            *(count(config.parallel_config) for count in heads),
        )
        if uses["mrope"]
        else ()
    )
    wanted = frozenset(name for name in uses if uses[name])
    return Model(device, model.get_vocab_size(), model.dtype, model.max_model_len, wanted, rotary)
