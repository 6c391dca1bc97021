"""vLLM's `InputProcessor`, which every request passes before the engine sees it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from ascend_patches.core import gates, runtime
from ascend_patches.core.facts import Facts
from ascend_patches.core.registry import loader
from ascend_patches.features.request_checks import support, values
from ascend_patches.features.request_checks.support import Engine
from ascend_patches.patching import process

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
        samples = hasattr(params, "temperature")
        if samples:
            _refuse(_objections(self, params))
        request = original(self, request_id, prompt, params, *args, **kwargs)
        # Placeholders for images and embeddings may lie outside the vocabulary.
        if samples and not request.mm_features and request.prompt_embeds is None:
            _refuse(values.to_prompt(request.prompt_token_ids, self.model_config.get_vocab_size()))
        if samples and request.sampling_params.max_tokens > _LONGEST_OUTPUT:
            request.sampling_params.max_tokens = _LONGEST_OUTPUT
        if samples:
            extra = request.sampling_params.extra_args or {}
            request.sampling_params.extra_args = {**extra, CHECKED: b""}
        return request

    return process_inputs


def check_engine(original: Any, self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    engine = _engine(vllm_config)
    if engine.v2 and engine.release == 18:
        raise ValueError(
            "vllm-ascend 0.18's V2 runner builds its request state without the arguments that "
            "vLLM 0.18 needs, and cannot start. Unset VLLM_USE_V2_MODEL_RUNNER."
        )
    ignores_processors = engine.v2 and (engine.on_310p or engine.release < 31)
    if ignores_processors and vllm_config.model_config.logits_processors:
        raise ValueError(
            "This V2 runner would ignore the custom logits processors. Remove --logits-processors, "
            "or serve with the V1 runner."
        )
    if getattr(vllm_config, "watermark_config", None) and (engine.on_310p or engine.drafts):
        raise ValueError(
            "vllm-ascend cannot write a watermark on the 310P, or with speculative decoding. "
            "Remove --watermark-config."
        )
    additional: dict[str, dict[str, bool]] = vllm_config.additional_config
    verification = additional.get("rejection_sampler_config") or {}
    for name in filter(verification.get, _LOSSY):
        runtime.logger.warning(
            "ascend_patches: %s accepts draft tokens that the model would not have drawn, so "
            "random requests do not follow their options exactly. Turn it off if they must.",
            name,
        )
    original(self, vllm_config, *args, **kwargs)


def _facts() -> Facts:
    facts = process.manager().facts
    assert facts is not None
    return facts


def _release() -> int:
    """vllm-ascend 0.N runs on vLLM 0.N."""
    version = _facts().vllm
    assert version is not None
    return version.minor


@functools.cache
def _has_only_v1(facts: Facts) -> bool:
    names = ("v1_is_forced", "310p_has_only_v1")
    return any(gates.holds(loader.condition(name), facts) for name in names)


def _engine(config: Any) -> Engine:
    import vllm.envs as envs

    release, on_310p = _release(), runtime.profile.name == "310p"
    asked = getattr(config, "use_v2_model_runner", getattr(envs, "VLLM_USE_V2_MODEL_RUNNER", True))
    return Engine(
        release,
        v2=bool(asked) and not _has_only_v1(_facts()),
        on_310p=on_310p,
        drafts=config.speculative_config is not None,
        asynchronous=bool(config.scheduler_config.async_scheduling),
        logprobs_mode=config.model_config.logprobs_mode,
    )


def _objections(processor: Any, params: Any) -> values.Objections:
    engine, model = _engine(processor.vllm_config), processor.model_config
    vocab, tokenizer = model.get_vocab_size(), processor.tokenizer
    yield from values.to_numbers(params, vocab, model.max_model_len, 63 if engine.v2 else 64)
    yield from values.to_ids(params, vocab)
    yield from support.to_options(params, engine)
    for name in ("bad_words", "stop"):
        if getattr(params, name) and tokenizer is None:
            yield name, "needs a tokenizer. Leave it out, or serve without --skip-tokenizer-init"
    words, stops = _bad_words(params, tokenizer), _stops(processor, params)
    yield from values.to_bans(params, words, stops)
    yield from support.to_sizes(params, words, stops, engine)


def _bad_words(params: Any, tokenizer: Any) -> list[list[int]]:
    if not params.bad_words:
        return []
    tokenized = copy.copy(params)
    try:
        tokenized.update_from_tokenizer(tokenizer)
    except IndexError:  # vLLM looks at the first token of a word that has none
        return [[]]
    return tokenized.bad_words_token_ids


def _stops(processor: Any, params: Any) -> set[int]:
    listed = processor.generation_config_fields.get("eos_token_id")
    ends = listed if isinstance(listed, list) else [listed]
    ends = [*ends, getattr(processor.tokenizer, "eos_token_id", None)]
    return {*params.all_stop_token_ids, *(token for token in ends if token is not None)}


def _refuse(objections: values.Objections) -> None:
    """Raise what vLLM's server answers with status 400."""
    for name, objection in objections:
        raise _client_error()(f"{name} {objection}.")


def _client_error() -> type[Exception]:
    if _release() < 27:
        return ValueError
    from vllm.exceptions import VLLMValidationError

    return VLLMValidationError
