"""Ways of splitting the logits between ranks that a release accepts, and then gets wrong."""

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
