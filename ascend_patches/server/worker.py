"""The moment at which a worker has chosen its device, and has yet to build its model runner."""

import sys
from datetime import timedelta
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import parallel_state

from ascend_patches.core import runtime
from ascend_patches.errors import PatchError, summarise
from ascend_patches.harness.checks import Model
from ascend_patches.patching import process
from ascend_patches.self_check import run
from ascend_patches.self_check.verdicts import Trials
from ascend_patches.server import launcher

# The ranks have just set their groups up together.
_ARRIVAL = timedelta(minutes=5)
# A trainer's process may start a pooling model's engine before or after one that samples.
_has_a_sampler = False
_idle_operations: set[str] = set()


def read_the_chip(original: Any, *args: Any, **kwargs: Any) -> Any:
    process.manager().read_the_chip()
    process.manager().notices.raise_if_stopped()
    return original(*args, **kwargs)


def check(original: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(device, *args, **kwargs)
    config = get_current_vllm_config()
    groups = _groups_that_sample_alike(config.parallel_config)
    for group in groups:
        _wait_for_all(group)

    def gather(own: Trials) -> list[Trials]:
        gathered = [own]
        for group in groups:
            parts: list[Any] = [None] * torch.distributed.get_world_size(group)
            torch.distributed.all_gather_object(parts, gathered, group=group)
            gathered = [trials for part in parts for trials in part]
        return gathered

    model = _model(config, torch.zeros(0, device=device).device)
    runtime.pass_over(runtime.passed_over - _idle_operations)
    run.at_start(process.manager(), model, gather)
    _spare_a_pooling_model(model)
    return result


def _spare_a_pooling_model(model: Model) -> None:
    """V1 builds a sampler for it too, whose warm-ups would compile untried kernels."""
    global _has_a_sampler
    _has_a_sampler |= bool(model.uses & {"v1", "v2"})
    _idle_operations.clear()
    if not _has_a_sampler:
        operations = {p.id: p.operation for p in process.manager().patches if p.operation}
        tried = {operations.get(patch_id) for patch_id in runtime.verdicts}
        _idle_operations.update(set(operations.values()) - tried - runtime.passed_over)
        runtime.pass_over(runtime.passed_over | _idle_operations)


def _groups_that_sample_alike(parallel: Any) -> list[Any]:
    groups = [parallel_state.get_tp_group(), getattr(parallel_state, "_PCP", None)]
    if launcher.is_used(parallel):
        groups.append(parallel_state.get_pp_group())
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
