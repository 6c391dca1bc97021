"""Rebinds one name, everywhere that it was copied to, and undoes that."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ascend_patches.core.registry.records import Symbol, Target
from ascend_patches.core.signatures import SEE_DRIFT, check_code, check_target
from ascend_patches.errors import LoadError, PatchError, summarise
from ascend_patches.patching.layers import Function, Layer, stacked

_MISSING = object()


class _Site:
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


_sites: dict[int, _Site] = {}


class Binding:
    """One target of one patch.

    Making it checks everything, and runs all of the patch's code that may import. `bind` and
    `undo` import nothing, so they are safe under a lock.
    """

    def __init__(
        self,
        patch_id: str,
        target: Target,
        rank: int = 0,
        adapt: Callable[[Function], Function] = lambda code: code,
    ) -> None:
        self.target = target
        self._owner, self._name = _locate(target.symbol)
        self._before = self._after = self._current()
        if target.action != "value" and inspect.isclass(self._before):
            # A function in its place would break isinstance and every subclass.
            raise PatchError(f"{target.symbol} is a class. Make one of its methods the target")
        signature = None if target.params is None else check_target(target, self._function())
        code = _load(target.code)
        if target.action == "value":
            self._after = code(self._before)
        elif signature:
            check_code(target, code, signature)
        self._layer = Layer(patch_id, target, adapt(code), rank)
        self._site: _Site | None = None
        self._names = {self._name}
        self._is_bound = False

    def bind(self) -> None:
        if self._is_bound:
            return
        if self.target.action != "value":
            # A site that we left may still be called, from beneath someone else's wrapper.
            site = _sites.get(id(self._current())) or self._site or _Site(self._current())
            site.set_layers([*site.layers, self._layer])
            self._site = _sites[id(site.wrapper)] = site
            self._before, self._after = site.found, site.wrapper
        self._names |= self._swap(self._before, self._after)
        self._is_bound = True

    def undo(self) -> None:
        if not self._is_bound:
            return
        self._is_bound = False
        if self._site:
            self._site.set_layers([x for x in self._site.layers if x is not self._layer])
            if self._site.layers:
                return
            del _sites[id(self._site.wrapper)]
        # A value may be one of the package's own functions, which must keep its own name.
        self._swap(self._after, self._before, None if self._site else self._names)

    def is_displaced(self) -> bool:
        """Tell whether someone has put another function there, rather than wrapped ours."""
        if not (self._site and self._is_bound) or self._current() is self._after:
            return False
        ours = getattr(self._after, "__func__", self._after)
        current = getattr(self._current(), "__func__", self._current())
        innermost = inspect.unwrap(current, stop=lambda found: found is ours)
        return not any(found is ours for found in (innermost, *_referred_to_by(innermost)))

    def _current(self) -> Any:
        return vars(self._owner).get(self._name)

    def _function(self) -> Any:
        """What is there, without its descriptor or Triton's decorator."""
        function = getattr(self._current(), "__func__", getattr(self._owner, self._name))
        return getattr(function, "fn", function)

    def _swap(self, old: Any, new: Any, only: set[str] | None = None) -> set[str]:
        """Return the names under which `old` was found."""
        swapped = set()
        if self._current() is old:
            setattr(self._owner, self._name, new)
        # `from x import f` leaves copies. A flag or a module is shared by name only by chance.
        if inspect.ismodule(self._owner) and callable(old):
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in ("vllm", "vllm_ascend", self.target.symbol.package):
                    namespace = getattr(module, "__dict__", {})
                    for key, value in list(namespace.items()):
                        if value is old and (only is None or key in only):
                            namespace[key] = new
                            swapped.add(key)
        return swapped


def _load(code: Symbol) -> Function:
    try:
        function: Function = pkgutil.resolve_name(str(code))
    except Exception as error:
        raise LoadError(
            f"{code} does not load ({summarise(error)}). Install it, and what it imports, on "
            "every node"
        ) from error
    if not callable(function):
        raise PatchError(f"{code} is not a function. Correct the registry")
    return function


def _referred_to_by(function: Any) -> list[Any]:
    """A wrapper written without functools.wraps keeps what it wraps in a cell or a global."""
    with suppress(TypeError, ValueError):
        variables = inspect.getclosurevars(function)
        return [*variables.nonlocals.values(), *variables.globals.values()]
    return []


def _locate(symbol: Symbol) -> tuple[Any, str]:
    owner: Any = sys.modules[symbol.module]
    *parents, name = symbol.path.split(".")
    for parent in parents:
        owner = getattr(owner, parent, _MISSING)
    if name not in getattr(owner, "__dict__", {}):
        raise PatchError(f"{symbol} does not exist in this build. {SEE_DRIFT}")
    return owner, name
