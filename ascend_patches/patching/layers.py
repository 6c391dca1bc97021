"""Stacks the patches of one function, counts their calls, and names them in their errors."""

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ascend_patches.core import runtime
from ascend_patches.core.registry.records import Target, toggle_of
from ascend_patches.core.signatures import ignores_original
from ascend_patches.errors import PatchError, summarise

Function = Callable[..., Any]


class Layer(NamedTuple):
    patch_id: str
    target: Target
    code: Function
    rank: int  # in the registry, since patches bind in whatever order their modules load


class Site:
    """A patched function, with the layers of every patch that targets it.

    The wrapper is a plain function because torch.compile cannot trace an object proxy. With no
    layers it only forwards, so undo also reaches references that we cannot see, such as a
    method that a layer has bound, or our wrapper beneath someone else's.
    """

    def __init__(self, found: Any) -> None:
        self.found = found
        self.layers: list[Layer] = []
        descriptor = type(found) if isinstance(found, staticmethod | classmethod) else None
        self.original: Function = found.__func__ if descriptor else found
        self.call = self.original

        @functools.wraps(self.original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self.call(*args, **kwargs)

        self.wrapper: Any = descriptor(wrapper) if descriptor else wrapper

    def set_layers(self, layers: list[Layer]) -> None:
        self.call, self.layers = stacked(layers, self.original), layers

    def bypasser_of(self, layer: Layer) -> str:
        """Say who has served a call in its place. Only a method can be overridden."""
        return ""


def stacked(layers: Sequence[Layer], original: Function) -> Function:
    """A hook that several patches share runs once."""
    sharers: dict[Any, list[Layer]] = {}
    # A replacement goes innermost, or it would cut off the wrappers beneath it.
    for layer in sorted(layers, key=lambda layer: (layer.target.action == "wrap", layer.rank)):
        sharers.setdefault(layer.target.code, []).append(layer)
    call, beneath = original, None
    for layer, *others in sharers.values():
        if beneath and ignores_original(layer.code):
            raise PatchError(
                f"{beneath} would never run, because {layer.patch_id} wraps {layer.target.symbol} "
                f"and does not call the original. Make {layer.target.code} call it"
            )
        call, beneath = _layered([layer, *others], call), layer.patch_id
    return call


def _layered(sharers: Sequence[Layer], inner: Function) -> Function:
    code = sharers[0].code
    counted = [layer.patch_id for layer in sharers if layer.target.role == "step"]
    # A service's hook runs before any patch has served, and in processes that sample nothing.
    is_service = sharers[0].target.code.module.startswith("ascend_patches.server.")
    if getattr(code, "counts_itself", False):
        counted = []
    announces = not (counted or is_service)

    def layer(*args: Any, **kwargs: Any) -> Any:
        for patch_id in counted:
            runtime.count_call(patch_id)
        if announces:
            runtime.note_use()
        try:
            return code(inner, *args, **kwargs)
        except Exception as error:
            if not (is_service and isinstance(error, PatchError)):  # a stop that we chose
                _report(sharers, error)
            raise

    def traced(*args: Any, **kwargs: Any) -> Any:
        try:
            return code(inner, *args, **kwargs)
        except Exception as error:
            # Such a hook may see every call of the process, and others' errors are not its own.
            frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
            if getattr(inner, "__code__", None) not in frames:
                _report(sharers, error)
            raise

    return traced if all(layer.target.role == "traced" for layer in sharers) else layer


def _report(sharers: Sequence[Layer], error: Exception) -> None:
    ids = list(dict.fromkeys(layer.patch_id for layer in sharers))
    runtime.count("errors", *ids)
    runtime.logger.error(
        "ascend_patches: an error passed through %s, at %s: %s. To rule that out, set %s.",
        ", ".join(ids),
        sharers[0].target.symbol,
        summarise(error),
        " ".join(f"{toggle_of(patch_id)}=0" for patch_id in ids),
    )
