"""All that can be wrong with a request's options, or with the engine's settings."""

from collections.abc import Iterator
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.features.request_checks import sharding, support, values
from ascend_patches.features.request_checks.errors import refusal, refuse
from ascend_patches.features.request_checks.support import Engine
from ascend_patches.patching import kept, process

_NO_TOKENIZER = "needs a tokenizer. Leave it out, or serve without --skip-tokenizer-init"


class Rules:
    """One engine's. Each method raises the client's error for the first option at fault.

    A small request takes vLLM so little time that each call here counts. So what does not depend on
    the request is worked out once, and a rule is called only if the request has its options.
    """

    def __init__(self, config: Any) -> None:
        model, engine = config.model_config, engine_of(config)
        self._engine, self._vocab = engine, model.get_vocab_size()
        self._longest, self._seed_bits = model.max_model_len, 63 if engine.v2 else 64
        self._has_tokenizer = not model.skip_tokenizer_init
        self._vllm_bounds_prompts = (
            engine.holds("front_end_bounds_prompts") and not model.is_multimodal_model
        )

    def check_as_sent(self, params: Any) -> None:
        for error in values.in_options(params, self._vocab):
            raise refusal(*error)
        if self._engine.unserved:
            refuse(support.in_options(params, self._engine))
        if not self._has_tokenizer:
            refuse((name, _NO_TOKENIZER) for name in ("bad_words", "stop") if getattr(params, name))

    def check_from_elsewhere(self, request: Any) -> None:
        """Another front end has made the request, so vLLM's Python checks have not run either."""
        self.check_as_sent(request.sampling_params)
        refuse(values.in_bias_ids(request.sampling_params, self._vocab))
        self.check_as_processed(request, is_from_elsewhere=True)

    def check_as_processed(self, request: Any, is_from_elsewhere: bool = False) -> None:
        """vLLM has now tokenised the prompt and bad words, and added the model's end tokens."""
        runtime.count_call("request_checks")
        params = request.sampling_params
        words = params.bad_words_token_ids or ()
        if words or (params.allowed_token_ids and params.min_tokens):
            refuse(values.in_bans(params, words, params.all_stop_token_ids))
        if self._engine.has_tables:
            refuse(support.in_sizes(params, words, params.all_stop_token_ids, self._engine))
        # Placeholders for images and embeddings may lie outside the vocabulary.
        if not request.mm_features and request.prompt_embeds is None:
            prompt = request.prompt_token_ids
            is_bounded = self._vllm_bounds_prompts and not is_from_elsewhere
            if not (is_bounded and type(sum(prompt)) is int):  # then all of them are whole
                for error in values.in_tokens("prompt", prompt, self._vocab):
                    raise refusal(*error)
        values.bring_in_range(params, self._longest, self._seed_bits)


def of(owner: Any) -> Rules:
    """`owner` is any object of vLLM's that has a `vllm_config`."""
    return kept.find(owner, Rules) or kept.put(owner, Rules(owner.vllm_config))


def in_settings(config: Any) -> Iterator[str]:
    engine = engine_of(config)
    yield from sharding.in_settings(config, engine)
    on_310p = engine.holds("310p_v2_lacks_extras")
    if engine.v2 and engine.holds("ascend_v2_cannot_start"):
        yield (
            "This vllm-ascend's V2 runner builds its request state without the arguments that "
            "vLLM needs, and cannot start. Unset VLLM_USE_V2_MODEL_RUNNER."
        )
    ignores_processors = engine.v2 and (on_310p or engine.holds("v2_states_take_tensors"))
    if ignores_processors and config.model_config.logits_processors:
        yield (
            "This V2 runner would ignore the custom logits processors. "
            f"Remove --logits-processors{engine.other_way('v2')}."
        )
    if getattr(config, "watermark_config", None) and (on_310p or engine.drafts):
        yield (
            "vllm-ascend cannot write a watermark on the 310P, or with speculative decoding. "
            "Remove --watermark-config."
        )


def engine_of(config: Any) -> Engine:
    import vllm.envs as envs

    facts = process.manager().facts
    assert facts is not None
    v2 = getattr(config, "use_v2_model_runner", getattr(envs, "VLLM_USE_V2_MODEL_RUNNER", True))
    return Engine(
        facts,
        v2=bool(v2) and not any(map(Engine(facts).holds, ("v1_is_forced", "310p_has_only_v1"))),
        drafts=config.speculative_config is not None,
        asynchronous=bool(config.scheduler_config.async_scheduling),
        processed=config.model_config.logprobs_mode.startswith("processed"),
    )
