"""vLLM's `InputProcessor`, which every request passes before the engine sees it."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.features.bad_words.encoder import encoder_of
from ascend_patches.features.request_checks import rules, values
from ascend_patches.features.request_checks.errors import refuse
from ascend_patches.patching import kept, process

# In `extra_args`, with bytes that no JSON can give, it spares the engine core a second check.
CHECKED = "ascend_patches_checked"
# Marks a stream's options, which are checked before its status is sent, and spares them one check.
# It is on the object, and not among its fields, so that no copy of it has this.
CHECKED_EARLY = "_ascend_patches_checked_early"
_LONG = 300  # from so many ids on, vLLM's loop over them takes longer than a call of numpy
_LOSSY = ("enable_block_verify", "enable_entropy_verify")


def checked(original: Callable[..., Any]) -> Callable[..., Any]:
    """Not a `wrap`, which would log and count each refusal as an error of the patch."""

    @functools.wraps(original)
    def process_inputs(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not hasattr(params, "temperature"):
            return original(self, request_id, prompt, params, *args, **kwargs)
        checks = kept.find(self, rules.Rules) or rules.of(self)  # one call fewer
        if not params.__dict__.pop(CHECKED_EARLY, False):
            checks.check_as_sent(params)
        try:
            request = original(self, request_id, prompt, params, *args, **kwargs)
        except IndexError:  # vLLM looks at the first token of a word that has none
            texts = map(str.lstrip, params.bad_words or ())
            words = [encoder_of(self.tokenizer)(text) for text in texts]
            refuse(values.in_bans(params, words, set()))
            raise
        checks.check_as_processed(request)
        processed = request.sampling_params
        theirs = processed.extra_args
        processed.extra_args = {**theirs, CHECKED: b""} if theirs else {CHECKED: b""}
        return request

    return process_inputs


def by_the_largest_id(original: Callable[..., None]) -> Callable[..., None]:
    """vLLM's check of allowed ids reads each in Python. Sparing it that pays for our own check."""

    @functools.wraps(original)
    def validate_allowed_token_ids(self: Any, vocabulary: Any) -> None:
        if (ids := self.allowed_token_ids) is None:
            return
        if len(ids) >= _LONG and (largest := values.largest_of(ids)) is not None:
            self = SimpleNamespace(allowed_token_ids=[largest])
        original(self, vocabulary)

    return validate_allowed_token_ids


def bias_by_the_largest_id(original: Callable[..., None]) -> Callable[..., None]:
    """The same for a bias. vLLM still reads one that has a stray id, to name them all."""

    @functools.wraps(original)
    def validate_logit_bias(self: Any, model_config: Any) -> None:
        if not self.logit_bias:
            return
        largest = (
            values.largest_of(list(self.logit_bias)) if len(self.logit_bias) >= _LONG else None
        )
        if largest is None or largest >= model_config.get_vocab_size():
            original(self, model_config)

    return validate_logit_bias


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
