"""vLLM's `InputProcessor`, which every request passes before the engine sees it."""

import functools
from collections.abc import Callable
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.features.request_checks import rules, values

# In `extra_args`, with bytes that no JSON can give, it spares the engine core a second check.
CHECKED = "ascend_patches_checked"
_LONGEST_OUTPUT = 2**30  # the V2 runner adds it to the prompt's length in an int32
_LOSSY = ("enable_block_verify", "enable_entropy_verify")


def checked(original: Callable[..., Any]) -> Callable[..., Any]:
    """Not a `wrap`, which would log and count each refusal as an error of the patch."""

    @functools.wraps(original)
    def process_inputs(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        runtime.count_call("request_checks")
        samples, config = hasattr(params, "temperature"), self.vllm_config
        if samples:
            refuse(rules.in_request(params, config, self.tokenizer, _end_tokens(self)), config)
        request = original(self, request_id, prompt, params, *args, **kwargs)
        # Placeholders for images and embeddings may lie outside the vocabulary.
        if samples and not request.mm_features and request.prompt_embeds is None:
            vocab = config.model_config.get_vocab_size()
            refuse(values.in_prompt(request.prompt_token_ids, vocab), config)
        if samples and request.sampling_params.max_tokens > _LONGEST_OUTPUT:
            request.sampling_params.max_tokens = _LONGEST_OUTPUT
        if samples:
            extra = request.sampling_params.extra_args or {}
            request.sampling_params.extra_args = {**extra, CHECKED: b""}
        return request

    return process_inputs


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


def _end_tokens(processor: Any) -> list[int]:
    listed = processor.generation_config_fields.get("eos_token_id")
    ends = listed if isinstance(listed, list) else [listed]
    ends = [*ends, getattr(processor.tokenizer, "eos_token_id", None)]
    return [token for token in ends if token is not None]


def refuse(errors: values.Errors, config: Any) -> None:
    """Raise what vLLM's server answers with status 400."""
    for name, error in errors:
        if rules.engine_of(config).holds("client_errors_have_a_class"):
            from vllm.exceptions import VLLMValidationError

            raise VLLMValidationError(f"{name} {error}.")
        raise ValueError(f"{name} {error}.")
