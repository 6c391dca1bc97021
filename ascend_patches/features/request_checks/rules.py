"""All that can be wrong with a request's options, or with the engine's settings."""

from collections.abc import Iterator
from typing import Any

from ascend_patches.features.request_checks import sharding, support, values
from ascend_patches.features.request_checks.support import Engine
from ascend_patches.patching import process


def as_sent(params: Any, model: Any, engine: Engine) -> values.Errors:
    """Yield each option at fault, with the rest of a sentence that gives the cause and the cure."""
    vocab = model.get_vocab_size()
    yield from values.in_numbers(params, vocab)
    yield from values.in_ids(params, vocab)
    if engine.unserved:
        yield from support.in_options(params, engine)
    for name in ("bad_words", "stop") if model.skip_tokenizer_init else ():
        if getattr(params, name):
            yield name, "needs a tokenizer. Leave it out, or serve without --skip-tokenizer-init"


def as_processed(request: Any, model: Any, engine: Engine) -> values.Errors:
    """By now vLLM has tokenised the prompt and the bad words, and added the model's end tokens."""
    params = request.sampling_params
    words = params.bad_words_token_ids or []
    if words or params.allowed_token_ids or params.logit_bias or params.min_tokens:
        yield from values.in_bans(params, words, params.all_stop_token_ids)
        yield from support.in_sizes(params, words, params.all_stop_token_ids, engine)
    # Placeholders for images and embeddings may lie outside the vocabulary.
    if not request.mm_features and request.prompt_embeds is None:
        yield from values.in_prompt(request.prompt_token_ids, model.get_vocab_size())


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
