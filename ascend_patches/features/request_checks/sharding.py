"""Ways of splitting the work between ranks that a release accepts, and then gets wrong."""

from collections.abc import Iterator
from typing import Any

from ascend_patches.features.request_checks.support import Engine

_HEAD = "lmhead_tensor_parallel_size"


def in_settings(config: Any, engine: Engine) -> Iterator[str]:
    settings: dict[str, Any] = config.additional_config
    sizes: dict[str, int] = settings.get("finegrained_tp_config") or {}
    shares_head = sizes.get(_HEAD, 0) > 1
    if settings.get("enable_reduce_sample") and engine.holds("ascend_has_reduce_sample"):
        if shares_head:
            yield (
                f"With both enable_reduce_sample and {_HEAD}, each replica would sample from a "
                "part of the vocabulary, and from another's requests. Remove one of them."
            )
        elif engine.v2 and config.parallel_config.tensor_parallel_size > 1:
            yield (
                "With enable_reduce_sample, each rank of the V2 runner would sample from its own "
                f"part of the vocabulary. Remove it{engine.other_way('v2')}."
            )
    if shares_head and engine.v2 and engine.holds("v2_cannot_share_the_lm_head"):
        yield (
            f"With {_HEAD}, this V2 runner would hang at its first request. "
            f"Remove it{engine.other_way('v2')}."
        )
    has_ngrams = engine.drafts and config.speculative_config.method == "ngram"
    if has_ngrams and not engine.holds("stages_hold_requests_back"):
        # A prefill node ends each request at its first token, and so checks no draft.
        only_prefills = getattr(config.kv_transfer_config, "kv_role", None) == "kv_producer"
        if config.parallel_config.pipeline_parallel_size > 1 and not only_prefills:
            yield (
                "With pipeline stages, this release would die at its first n-gram draft. Remove "
                "--speculative-config or --pipeline-parallel-size, or upgrade to vllm-ascend 0.24."
            )
