"""Follows a patched method into other plugins' subclasses, which may never call it.

vLLM's and vllm-ascend's own subclasses are not followed: the registry has a target for each one
that matters. Until a plugin overrides the method, a call costs nothing more.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from ascend_patches.core import runtime
from ascend_patches.patching.layers import Function, Layer, Site, stacked

Code = TypeVar("Code", bound=Function)


def also_on_overrides(code: Code) -> Code:
    """Mark a wrapper that is right around any override with the same parameters.

    It always calls the original, and relies on nothing that the original does inside.
    """
    vars(code)["also_on_overrides"] = True
    return code


def is_a_plugins(definition: Any, patched_package: str) -> bool:
    return _package(definition) not in ("vllm", "vllm_ascend", "ascend_patches", patched_package)


def name_of(definer: type) -> str:
    return f"{definer.__module__}:{definer.__qualname__}"


@dataclass
class _Call:
    site: "MethodSite"
    is_wrapped: bool
    reached: bool = False


# The calls of overrides that are under way.
_calls = ContextVar[tuple[_Call, ...]]("calls", default=())
_listeners: dict[tuple[type, str], dict[Callable[[Any], None], None]] = {}


class MethodSite(Site):
    def __init__(self, found: Any, owner: type, name: str) -> None:
        super().__init__(found)
        self.owner, self.name = owner, name
        self._overrides: list[_Override] = []
        # The classes that have passed the method by, and whether the marked wrappers ran there.
        self._bypassers: dict[type, bool] = {}

    def set_layers(self, layers: list[Layer]) -> None:
        super().set_layers(layers)
        if layers:
            _after(self.owner, "__init_subclass__")[self._look_at] = None
            for subclass in _subclasses(self.owner):
                self._look_at(subclass)
            self._restack()
            return
        for name in ("__init_subclass__", "__init__"):
            for listener in (self._look_at, self._note_instance):
                _listeners.get((self.owner, name), {}).pop(listener, None)
        while self._overrides:
            self._overrides.pop().remove()

    def bypasser_of(self, layer: Layer) -> str:
        # A method that is assigned later is found at another step on each rank: it is only watched.
        for subclass in _subclasses(self.owner):
            self._look_at(subclass, may_wrap=False)
        for definer, is_wrapped in list(self._bypassers.items()):
            if not (is_wrapped and _is_marked(layer)):
                return self._describe(definer)
        return ""

    def note_bypass(self, definer: type, is_wrapped: bool) -> None:
        if definer in self._bypassers:
            return
        self._bypassers[definer] = is_wrapped
        lost = {x.patch_id: None for x in self.layers if not (is_wrapped and _is_marked(x))}
        if lost:
            runtime.logger.warning(
                "ascend_patches: %s cannot serve: %s. Make it call super(), or remove that plugin.",
                ", ".join(lost),
                self._describe(definer),
            )

    def _describe(self, definer: type) -> str:
        return f"{name_of(definer)} overrides {self.owner.__name__}.{self.name} and bypasses it"

    def _look_at(self, subclass: type, may_wrap: bool = True) -> None:
        for definer in self._plugins_in(subclass):
            if any(layer.target.role == "traced" for layer in self.layers):
                # torch.compile could not trace a watcher, so the override's code is read instead.
                _after(self.owner, "__init__")[self._note_instance] = None
            elif not {*getattr(self._method_of(definer), "watchers", ())} & {*self._overrides}:
                self._overrides.append(_Override(self, definer, may_wrap))
                self._restack()

    def _note_instance(self, instance: object) -> None:
        for definer in self._plugins_in(type(instance)):
            if not self._names_the_method(definer):
                self.note_bypass(definer, is_wrapped=False)

    def _plugins_in(self, subclass: type) -> list[type]:
        """The plugins' classes, mixins included, whose methods lie on the way to ours."""
        found = []
        for definer in subclass.__mro__[: subclass.__mro__.index(self.owner)]:
            if inspect.isfunction(method := self._method_of(definer)):
                if is_a_plugins(method, _package(self.owner)):
                    found.append(definer)
                elif not self._names_the_method(definer):
                    return []  # the release's own subclass does not call it either
        return found

    def _method_of(self, definer: type) -> Any:
        found = vars(definer).get(self.name)
        return getattr(found, "__func__", found)

    def _names_the_method(self, definer: type) -> bool:
        code = getattr(inspect.unwrap(self._method_of(definer)), "__code__", None)
        return code is None or self.name in code.co_names

    def _restack(self) -> None:
        if not self._overrides:
            return
        marked = list(filter(_is_marked, self.layers))
        whole = stacked(self.layers, self.original)
        rest = stacked([x for x in self.layers if not _is_marked(x)], self.original)

        def call(*args: Any, **kwargs: Any) -> Any:
            is_wrapped = False
            for outer in _calls.get():
                # A patched subclass of the release's own stands for its base.
                if outer.site.name == self.name and issubclass(self.owner, outer.site.owner):
                    outer.reached = True
                is_wrapped |= outer.site is self and outer.is_wrapped
            return (rest if is_wrapped else whole)(*args, **kwargs)

        self.call = call
        for override in list(self._overrides):
            override.set_layers(marked)


class _Override(Site):
    """A plugin's method. It gets the marked wrappers, and tells when it has not called ours."""

    def __init__(self, site: MethodSite, definer: type, may_wrap: bool) -> None:
        super().__init__(vars(definer)[site.name])
        self._site, self._definer = site, definer
        self._wraps = may_wrap and _parameters(self.original) == _parameters(site.original)
        wrapper = getattr(self.wrapper, "__func__", self.wrapper)
        wrapper.watchers = (*getattr(self.original, "watchers", ()), self)
        setattr(definer, site.name, self.wrapper)

    def set_layers(self, layers: list[Layer]) -> None:
        site, plain = self._site, functools.partial(self._watched, False)
        wrapped = stacked(layers, functools.partial(self._watched, True)) if self._wraps else plain
        has_self = inspect.isfunction(self.found)

        def call(*args: Any, **kwargs: Any) -> Any:
            if has_self and not isinstance(args[0], site.owner):  # a mixin, in another class
                return self.original(*args, **kwargs)
            if any(outer.site is site and outer.is_wrapped for outer in _calls.get()):
                return self._watched(True, *args, **kwargs)
            return wrapped(*args, **kwargs)

        self.call = call

    def remove(self) -> None:
        self.call = self.original
        if vars(self._definer).get(self._site.name) is self.wrapper:
            setattr(self._definer, self._site.name, self.found)

    def _watched(self, is_wrapped: bool, /, *args: Any, **kwargs: Any) -> Any:
        call = _Call(self._site, is_wrapped)
        token = _calls.set((*_calls.get(), call))
        try:
            result = self.original(*args, **kwargs)
        finally:
            _calls.reset(token)
        if not call.reached:
            self._site.note_bypass(self._definer, is_wrapped)
        return result


def _after(owner: type, name: str) -> dict[Callable[[Any], None], None]:
    """Return the functions that are given each new subclass, or each new instance."""
    if (owner, name) not in _listeners:
        listeners, own = _listeners.setdefault((owner, name), {}), vars(owner).get(name)

        @functools.wraps(getattr(owner, name))
        def hook(new: Any, /, *args: Any, **kwargs: Any) -> None:
            where = (None, new) if isinstance(new, type) else (new,)
            (own.__get__(*where) if own else getattr(super(owner, new), name))(*args, **kwargs)
            for listener in list(listeners):
                listener(new)

        setattr(owner, name, hook if name == "__init__" else classmethod(hook))
    return _listeners[owner, name]


def _subclasses(owner: type) -> Iterator[type]:
    subclass: type
    for subclass in type.__subclasses__(owner):
        yield subclass
        yield from _subclasses(subclass)


def _is_marked(layer: Layer) -> bool:
    return hasattr(layer.code, "also_on_overrides")


def _package(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _parameters(function: Function) -> list[str]:
    return list(inspect.signature(function).parameters)
