"""vLLM's `InputProcessor`, which every request passes before the engine sees it."""

import functools
from collections.abc import Callable
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.features.request_checks import rules, values
from ascend_patches.features.request_checks.errors import client_error
from ascend_patches.features.request_checks.support import Engine
from ascend_patches.patching import kept, process

# In `extra_args`, with bytes that no JSON can give, it spares the engine core a second check.
CHECKED = "ascend_patches_checked"
_LOSSY = ("enable_block_verify", "enable_entropy_verify")


def checked(original: Callable[..., Any]) -> Callable[..., Any]:
    """Not a `wrap`, which would log and count each refusal as an error of the patch."""

    @functools.wraps(original)
    def process_inputs(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not hasattr(params, "temperature"):
            return original(self, request_id, prompt, params, *args, **kwargs)
        check_as_sent(self, params)
        try:
            request = original(self, request_id, prompt, params, *args, **kwargs)
        except IndexError:  # vLLM looks at the first token of a word that has none
            texts = map(str.lstrip, params.bad_words or ())
            words = [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]
            refuse(values.in_bans(params, words, set()))
            raise
        check_as_processed(self, request)
        processed = request.sampling_params
        processed.extra_args = {**(processed.extra_args or {}), CHECKED: b""}
        return request

    return process_inputs


def check_as_sent(owner: Any, params: Any) -> None:
    """`owner` is any object of vLLM's that has a `vllm_config`."""
    refuse(rules.as_sent(params, owner.vllm_config.model_config, _engine_of(owner)))


def check_as_processed(owner: Any, request: Any) -> None:
    runtime.count_call("request_checks")
    model, engine = owner.vllm_config.model_config, _engine_of(owner)
    refuse(rules.as_processed(request, model, engine))
    values.bring_in_range(request.sampling_params, model.max_model_len, 63 if engine.v2 else 64)


def check_engine(original: Any, self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    for error in rules.in_settings(vllm_config):
        raise ValueError(error)
    additional: dict[str, dict[str, bool]] = vllm_config.additional_config
    verification = additional.get("rejection_sampler_config") or {}
    for name in filter(verification.get, _LOSSY):
        runtime.logger.warning(
            "ascend_patches: %s accepts draft tokens that the model would not have drawn, so "
            "random requests do not follow their options exactly. Turn it off if they must.",
            name,
        )
    original(self, vllm_config, *args, **kwargs)


def refuse(errors: values.Errors) -> None:
    for name, error in errors:
        raise client_error(f"{name} {error}.")


@functools.cache
def is_on() -> bool:
    states = {record.id: record.state for record in process.manager().snapshot()}
    return states["request_checks"] not in ("disabled", "skipped")


def _engine_of(owner: Any) -> Engine:
    return kept.find(owner, Engine) or kept.put(owner, rules.engine_of(owner.vllm_config))
