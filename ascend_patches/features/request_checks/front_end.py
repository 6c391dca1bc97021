"""vLLM's `InputProcessor`, which every request passes before the engine sees it."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.features.request_checks import rules, values
from ascend_patches.features.request_checks.errors import refuse
from ascend_patches.patching import process

# In `extra_args`, with bytes that no JSON can give, it spares the engine core a second check.
CHECKED = "ascend_patches_checked"
# On the object, and not among its fields, so that no copy of it has this.
_CHECKED_EARLY = "_ascend_patches_checked_early"
_LOSSY = ("enable_block_verify", "enable_entropy_verify")


def checked(original: Callable[..., Any]) -> Callable[..., Any]:
    """Not a `wrap`, which would log and count each refusal as an error of the patch."""

    @functools.wraps(original)
    def process_inputs(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not hasattr(params, "temperature"):
            return original(self, request_id, prompt, params, *args, **kwargs)
        checks = rules.of(self)
        if not params.__dict__.pop(_CHECKED_EARLY, False):
            checks.check_as_sent(params)
        try:
            request = original(self, request_id, prompt, params, *args, **kwargs)
        except IndexError:  # vLLM looks at the first token of a word that has none
            texts = map(str.lstrip, params.bad_words or ())
            words = [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]
            refuse(values.in_bans(params, words, set()))
            raise
        checks.check_as_processed(request)
        processed = request.sampling_params
        processed.extra_args = {**(processed.extra_args or {}), CHECKED: b""}
        return request

    return process_inputs


def check_early(owner: Any, params: Any) -> None:
    """Before a stream's status is sent. The input processor then skips these checks, once."""
    rules.of(owner).check_as_sent(params)
    params.__dict__[_CHECKED_EARLY] = True


def by_the_largest_id(original: Callable[..., None]) -> Callable[..., None]:
    """vLLM's check of allowed ids reads each in Python. Sparing it that pays for our own check."""

    @functools.wraps(original)
    def validate_allowed_token_ids(self: Any, vocabulary: Any) -> None:
        ids = self.allowed_token_ids
        if ids and len(ids) >= values.MANY and (largest := values.largest_of(ids)) is not None:
            self = SimpleNamespace(allowed_token_ids=[largest])
        original(self, vocabulary)

    return validate_allowed_token_ids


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


@functools.cache
def is_on() -> bool:
    states = {record.id: record.state for record in process.manager().snapshot()}
    return states["request_checks"] not in ("disabled", "skipped")
