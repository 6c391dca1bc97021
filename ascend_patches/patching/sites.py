"""Rebinds one name, everywhere that it was copied to, and undoes that."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ascend_patches import runtime
from ascend_patches.errors import PatchError, summarise
from ascend_patches.registry.records import Symbol, Target

Function = Callable[..., Any]
_MISSING = object()
SEE_DRIFT = "Run `ascend-patches drift` on this build's folder to see what changed"


class _Site:
    """A patched function, with the layers of every patch that targets it.

    The stand-in is a plain function because torch.compile cannot trace an object proxy. With no
    layers it only forwards, so undo also reaches references that we cannot see, such as a
    method that a layer has bound, or our stand-in beneath someone else's wrapper.
    """

    def __init__(self, found: Any) -> None:
        self.found = found
        self.layers: list[tuple[str, Target, Function]] = []
        descriptor = type(found) if isinstance(found, staticmethod | classmethod) else None
        self.original: Function = found.__func__ if descriptor else found
        self.call = self.original

        @functools.wraps(self.original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return self.call(*args, **kwargs)

        self.stand_in: Any = descriptor(stand_in) if descriptor else stand_in

    def rebuild(self) -> None:
        call = self.original
        # A replacement goes innermost, or it would cut off the wrappers beneath it.
        for layer in sorted(self.layers, key=lambda layer: layer[1].action == "wrap"):
            call = _layered(*layer, call)
        self.call = call


_sites: dict[int, _Site] = {}


def _layered(patch_id: str, target: Target, code: Function, inner: Function) -> Function:
    def step(*args: Any, **kwargs: Any) -> Any:
        runtime.count_call(patch_id)
        return code(inner, *args, **kwargs)

    def upkeep(*args: Any, **kwargs: Any) -> Any:
        runtime.note_use()
        return code(inner, *args, **kwargs)

    def traced(*args: Any, **kwargs: Any) -> Any:
        return code(inner, *args, **kwargs)

    return {"step": step, "upkeep": upkeep, "traced": traced}[target.role]


class Binding:
    """One target of one patch. Making it checks everything; only `bind` changes vLLM."""

    def __init__(self, patch_id: str, target: Target) -> None:
        self.target = target
        self._owner, self._name = _locate(target.symbol)
        if target.action != "value" and inspect.isclass(self._current()):
            # A function in its place would break isinstance and every subclass.
            raise PatchError(f"{target.symbol} is a class. Make one of its methods the target")
        if target.params is not None:
            _check_parameters(target, getattr(self._owner, self._name), self._current())
        try:
            self._layer = (patch_id, target, pkgutil.resolve_name(str(target.code)))
        except Exception as error:
            raise PatchError(
                f"{target.code} does not load ({summarise(error)}). Install it, and what it "
                "imports, on every node"
            ) from error
        if not callable(self._layer[2]):
            raise PatchError(f"{target.code} is not a function. Correct the registry")
        self._site: _Site | None = None
        self._before: Any = None
        self._after: Any = None
        self._names = {self._name}

    def bind(self) -> None:
        current = self._current()
        if self.target.action == "value":
            self._before, self._after = current, self._layer[2](current)
        else:
            site = self._site = _sites.get(id(current)) or _Site(current)
            _sites[id(site.stand_in)] = site
            site.layers.append(self._layer)
            site.rebuild()
            self._before, self._after = site.found, site.stand_in
        self._names |= self._swap(self._before, self._after)

    def undo(self) -> None:
        if self._site:
            self._site.layers.remove(self._layer)
            self._site.rebuild()
            if self._site.layers:
                return
            del _sites[id(self._site.stand_in)]
        # A value may be one of the package's own functions, which must keep its own name.
        self._swap(self._after, self._before, None if self._site else self._names)

    def is_displaced(self) -> bool:
        """Tell whether someone has put another function there, rather than wrapped ours."""
        if self._site is None or self._current() is self._after:
            return False
        ours = getattr(self._after, "__func__", self._after)
        current = getattr(self._current(), "__func__", self._current())
        innermost = inspect.unwrap(current, stop=lambda found: found is ours)
        return not any(found is ours for found in (innermost, *_referred_to_by(innermost)))

    def _current(self) -> Any:
        return vars(self._owner).get(self._name)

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


def _check_parameters(target: Target, attribute: Any, raw: Any) -> None:
    assert target.params is not None
    function = getattr(raw, "__func__", attribute)
    try:
        found = tuple(inspect.signature(getattr(function, "fn", function)).parameters)
    except (TypeError, ValueError):
        raise PatchError(f"{target.symbol} is no longer a function. {SEE_DRIFT}") from None
    if not parameters_match(target.params, found):
        raise PatchError(
            f"{target.symbol} takes ({', '.join(found)}), but the patch was written for "
            f"({', '.join(target.params)}). {SEE_DRIFT}"
        )


def parameters_match(expected: tuple[str, ...], found: tuple[str, ...]) -> bool:
    """A last entry of `...` admits any further parameters."""
    expected = tuple(name.lstrip("*") for name in expected)
    if expected[-1:] == ("...",):
        return found[: len(expected) - 1] == expected[:-1]
    return found == expected
