"""Rebinds one name, everywhere that it was copied to, and undoes that."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from ascend_patches.core.registry.records import Symbol, Target
from ascend_patches.core.signatures import SEE_DRIFT, check_code, check_target
from ascend_patches.errors import LoadError, PatchError, summarise
from ascend_patches.patching.layers import Function, Layer, Site
from ascend_patches.patching.overrides import MethodSite, is_a_plugins, name_of

_MISSING = object()
_sites: dict[int, Site] = {}


def sites() -> list[Site]:
    """Every function that is patched now."""
    return list(_sites.values())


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
        self._site: Site | None = None
        self._names = {self._name}
        self._is_bound = False

    def bind(self) -> None:
        if self._is_bound:
            return
        if self.target.action != "value":
            # A site that we left may still be called, from beneath someone else's wrapper.
            site = _sites.get(id(self._current())) or self._site or self._new_site()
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

    def loss(self) -> str:
        """Say who keeps calls from reaching the patch, if anyone does."""
        if not (self._site and self._is_bound):
            return ""
        symbol = self.target.symbol
        owner = _owner_of(symbol)
        if (
            owner is not self._owner
            and inspect.isclass(owner)
            and is_a_plugins(owner, symbol.package)
        ):
            return f"{name_of(owner)} has taken the place of {symbol}"
        # The engine's thread may have undone it meanwhile.
        if self.target.role != "bookkeeping" and self._is_displaced() and self._is_bound:
            return f"another plugin replaced {symbol} after it was patched"
        return self._site.bypasser_of(self._layer)

    def _new_site(self) -> Site:
        if inspect.isclass(self._owner):
            return MethodSite(self._current(), self._owner, self._name)
        return Site(self._current())

    def _is_displaced(self) -> bool:
        """Tell whether someone has put another function there, rather than wrapped ours."""
        current = self._current()
        if current is self._after:
            return False
        # The 310P's rejection sampler puts its own method under a function's name, for one step.
        if inspect.ismethod(current) and not is_a_plugins(current, self.target.symbol.package):
            return False
        ours, current = (getattr(each, "__func__", each) for each in (self._after, current))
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


def _as_released(module: ModuleType, name: str) -> Any:
    """Return the module's own class, even if a plugin has put a subclass under its name."""
    found = getattr(module, name, _MISSING)
    own = (module.__name__, name)
    bases = getattr(found, "__mro__", ())
    return next((base for base in bases if (base.__module__, base.__name__) == own), found)


def _owner_of(symbol: Symbol) -> Any:
    owner: Any = sys.modules.get(symbol.module)
    for parent in symbol.path.split(".")[:-1]:
        owner = (
            _as_released(owner, parent) if inspect.ismodule(owner) else getattr(owner, parent, None)
        )
    return owner


def _locate(symbol: Symbol) -> tuple[Any, str]:
    owner, name = _owner_of(symbol), symbol.path.rpartition(".")[2]
    if name in getattr(owner, "__dict__", {}):
        return owner, name
    if inspect.isclass(owner) and is_a_plugins(owner, symbol.package):
        raise PatchError(f"{name_of(owner)} has taken the place of {symbol}. Remove that plugin")
    raise PatchError(f"{symbol} does not exist in this build. {SEE_DRIFT}")
