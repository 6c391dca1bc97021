"""Checks in the engine core each request that our front end has not seen, such as the Rust one's.

vLLM ends a request alone if its preprocessing fails. These are values, and not wrappers, which
would log and count each refusal as an error of ours.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ascend_patches.features.request_checks import front_end, rules

Function = Callable[..., Any]


class _Unreadable(NamedTuple):
    """Stands for a request whose options vLLM refused as it decoded them."""

    request_id: str
    client_index: int
    error: Exception


def guarded(original: Function) -> Function:
    @functools.wraps(original)
    def preprocess_add_request(self: Any, request: Any) -> Any:
        if isinstance(request, _Unreadable):
            raise request.error
        params = request.sampling_params
        extra = params and params.extra_args
        if extra and extra.get(front_end.CHECKED) == b"":
            # No worker or logits processor sees the mark.
            params.extra_args = _without_the_mark(extra) if len(extra) > 1 else None
        elif params is not None and front_end.is_on():
            rules.of(self).check_from_elsewhere(request)
        return original(self, request)

    return preprocess_add_request


def forgiving(original: Function) -> Function:
    """An error here would end the thread that reads every request."""

    @functools.wraps(original)
    def decode(self: Any, bufs: Any) -> Any:
        try:
            return original(self, bufs)
        except Exception as error:
            names = getattr(self.decoder.type, "__struct_fields__", ())
            if "sampling_params" not in names:
                raise
            fields = dict(zip(names, msgspec.msgpack.decode(bufs[0]), strict=False))
            return _Unreadable(fields["request_id"], fields.get("client_index", 0), error)

    return decode


def checking_settings(original: Function) -> Function:
    """The plugins load as the engine core is built, so this is the first moment after that."""

    @functools.wraps(original)
    def initialize_kv_caches(self: Any, vllm_config: Any) -> Any:
        from vllm import envs

        if envs.VLLM_USE_RUST_FRONTEND and front_end.is_on():
            front_end.check_engine(lambda *_: None, None, vllm_config)
        return original(self, vllm_config)

    return initialize_kv_caches


def _without_the_mark(extra: dict[str, Any]) -> dict[str, Any]:
    """The completions of `n` share the dictionary, in an engine that has no wire."""
    rest = extra.copy()
    del rest[front_end.CHECKED]
    return rest
