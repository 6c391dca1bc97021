"""Records what code asks of the chip: its calls, where CANN runs each, and its waits.

    with Record("310p") as record:
        step()
    assert not record.off_the_core() and not record.waits and len(record.calls) <= 20

A call is a kernel's launch, a native operator, or a torch operator on the device that is neither a
view nor an allocation. It needs no mocked host, and works beside one.

All tensors are the CPU's, so the record tells the two sides apart by how each was made. As with the
mock's generators, a `torch.device` or "npu" stands for the chip, and "cpu" or no device for the
host. A tensor that is older than the record is on the device, unless numpy shares its memory.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, cast
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ascend_patches_testbed import routing
from ascend_patches_testbed.npu import streams

UPLOAD, DOWNLOAD, KERNEL = "upload", "download", "kernel"

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_READS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
_NO_WORK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_WORK |= {"_unsafe_view", "lift_fresh", "resize_", "set_", "record_stream", "is_pinned"}
# The host must learn the result, or its shape. Older CANN reads `index_fill`'s index back.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
_WAITING |= {"unique_consecutive", "index_fill", "index_fill_"}
_MOCK = "ascend_patches_testbed.npu."
_PLUMBING = ("torch.", "triton.", "contextlib", __name__, f"{_MOCK}tensors", f"{_MOCK}streams")


@dataclass(frozen=True)
class Call:
    operator: str  # or the kernel's name
    route: str  # one of `routing`'s three, or UPLOAD, DOWNLOAD or KERNEL
    module: str  # whose code made the call
    line: int
    operands: str = ""

    def __str__(self) -> str:
        return f"{self.module}:{self.line}: {self.operator}({self.operands}): {self.route}"


def is_on_device(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    return vars(storage).get("is_on_device", storage.resizable())


def _place(tensor: torch.Tensor, on_device: bool) -> None:
    vars(tensor.untyped_storage())["is_on_device"] = on_device


def _tensors_in(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _names_the_device(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    """Whether the call asks for a result on the device. None if it does not say."""
    if function is torch.Tensor.cpu:
        return False
    named = [kwargs.get("device"), *(args[1:2] if function is torch.Tensor.to else ())]
    for device in named:
        if isinstance(device, torch.Tensor):
            return is_on_device(device)
        if isinstance(device, torch.device | str | int):
            return not isinstance(device, str) or device != "cpu"
    return None


class Record:
    def __init__(self, chip: str) -> None:
        if chip not in routing.CHIPS:
            raise ValueError(f"chip is {chip!r}; there are rules for {', '.join(routing.CHIPS)}")
        self.chip = chip
        self.calls: list[Call] = []
        self.waits: list[Call] = []
        self._named: bool | None = None  # the side that the running torch function asked for
        self._given = False  # whether it was given a tensor on the device
        self._is_paused = False
        self._native: FrameType | None = None

    def off_the_core(self, prefix: str = "") -> set[str]:
        """The calls, of modules whose names start so, that go to the AI CPU or have no rule."""
        slow = (routing.AI_CPU, routing.NO_RULE)
        return {str(c) for c in self.calls if c.route in slow and c.module.startswith(prefix)}

    def __enter__(self) -> "Record":
        self._stack = ExitStack()
        self._stack.enter_context(_Functions(self._function))
        self._operators = self._stack.enter_context(_Operators(self._operator))
        self._watch(streams.Event, "synchronize", self._synchronize)
        if sys.modules.get("triton"):
            from triton.runtime import interpreter

            self._watch(interpreter.GridExecutor, "__call__", self._launch)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()
        self._native = None

    def _ran(self, run: Callable[[], Any], made: list[torch.Tensor]) -> None:
        """The device has done `run`, which gave the new tensors `made`."""

    def _watch(self, owner: type, name: str, watcher: Callable[..., None]) -> None:
        method = getattr(owner, name)
        watched = mock.patch.object(owner, name, lambda *a, **k: watcher(method, *a, **k))
        self._stack.enter_context(watched)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _synchronize(self, method: Callable[..., None], event: Any) -> None:
        self._note("synchronize", DOWNLOAD, is_call=False, waits=True)
        method(event)

    def _launch(self, method: Callable[..., None], executor: Any, *args: Any, **more: Any) -> None:
        self._note(executor.fn.__name__, KERNEL)
        with self._paused():
            method(executor, *args, **more)
        self._ran(lambda: method(executor, *args, **more), [])

    def _function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Sees the device that Python names, which the operators below no longer do."""
        if self._is_paused:
            return function(*args, **kwargs)
        named = _names_the_device(function, args, kwargs)
        given = any(map(is_on_device, _tensors_in(args, kwargs)))
        if function in _READS and given:
            self._note(function.__name__, DOWNLOAD, waits=True)
        if function in _FROM_DATA and not torch.is_tensor(args[function is _FROM_DATA[-1]]):
            with self._paused():
                result = function(*args, **kwargs).clone() if named else function(*args, **kwargs)
            _place(result, given if named is None else named)
            if is_on_device(result):
                self._note(function.__name__, UPLOAD, waits=True)
            return result
        moves = function in (torch.Tensor.to, torch.Tensor.cpu, *_FROM_DATA[1:3])
        if moves and named not in (None, is_on_device(args[0])):
            if function is not torch.Tensor.to:
                function, args, kwargs = torch.Tensor.to, args[:1], {"dtype": kwargs.get("dtype")}
            kwargs = kwargs | {"copy": True}
        before, self._named, self._given = (self._named, self._given), named, given
        try:
            return function(*args, **kwargs)
        finally:
            self._named, self._given = before

    def _operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_paused or operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs)
        # An operator that is made of others comes here whole in inference mode, or if it is custom.
        with self._operators:
            parts = operator.decompose(*args, **kwargs)
            if parts is not NotImplemented:
                return parts
            if operator.namespace not in ("aten", "c10d"):
                return operator.redispatch(_CPU_KERNEL, *args, **kwargs)
        with self._paused():
            result = operator(*args, **kwargs)
            self._account(operator, args, kwargs, result)
        return result

    def _account(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        name, overload = operator.__name__.split(".")
        inputs, results = _tensors_in(args, kwargs), _tensors_in(result)
        if name == "lift_fresh":
            _place(result, False)
        if operator.is_view:
            return
        reads = any(map(is_on_device, inputs)) if inputs else self._given
        writes = reads if self._named is None else self._named
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        made = [tensor for tensor in results if id(tensor.untyped_storage()) not in known]
        for tensor in made:
            _place(tensor, writes)
        if name == "copy_":
            writes, reads = is_on_device(args[0]), is_on_device(args[1])
            reads = reads or (writes and args[1].ndim == 0)  # a Python number is a fill
        waits = _waits(name, args, kwargs)
        is_idle = name in _NO_WORK or (results and not results[0].numel() and not waits)
        if is_idle or not (writes or (reads and name in ("copy_", "_to_copy"))):
            return
        if name in ("copy_", "_to_copy") and reads != writes:
            is_queued = kwargs.get("non_blocking") or any(args[2:])
            route, waits = UPLOAD if writes else DOWNLOAD, not is_queued
        elif operator.namespace == "c10d":
            route, waits = KERNEL, False
        elif not results:
            route, waits = DOWNLOAD, True
        else:
            route = routing.route(name, overload, routing.Use(self.chip, args, kwargs, results[0]))
        shapes = [f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in inputs + made]
        self._note(name, route, ", ".join(shapes), waits=waits)
        self._ran(lambda: operator(*args, **kwargs), made if len(made) == len(results) else [])

    def _note(
        self, name: str, route: str, operands: str = "", is_call: bool = True, waits: bool = False
    ) -> None:
        frame, native = sys._getframe(), None
        while (module := frame.f_globals.get("__name__", "")).startswith((*_PLUMBING, _MOCK)):
            native = native if module.startswith(_PLUMBING) else frame
            frame = cast(FrameType, frame.f_back)
        if native and route != KERNEL:
            # The chip does in one call what the mock of a native operator does in many.
            is_call, self._native = native is not self._native, native
            name, route, operands, waits = native.f_code.co_name, KERNEL, "", False
        call = Call(name, route, module, frame.f_lineno, operands)
        self.calls += [call] * is_call
        self.waits += [call] * waits


def _waits(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name.startswith("index_put") or name == "index":
        # A mask becomes `nonzero`, and the host's indices are sent with a blocking copy.
        indices = _tensors_in(args[1])
        return any(index.dtype == torch.bool or not is_on_device(index) for index in indices)
    return name in _WAITING


class Capture(Record):
    """A record that is replayed as an ACL graph is: the same calls, on the same memory.

    No Python runs again, so whatever the host worked out stays as it was.
    """

    def __init__(self, chip: str) -> None:
        super().__init__(chip)
        self._tape: list[tuple[Callable[[], Any], list[torch.Tensor]]] = []

    def _ran(self, run: Callable[[], Any], made: list[torch.Tensor]) -> None:
        self._tape.append((run, made))

    @torch.inference_mode()
    def forget_results(self) -> None:
        """A real capture runs nothing, so what it makes holds no values until the first replay."""
        for _, made in self._tape:
            for tensor in made:
                tensor.untyped_storage().fill_(0)

    @torch.inference_mode()
    def replay(self) -> None:
        for run, made in self._tape:
            results = _tensors_in(run())
            for old, new in zip(made, results, strict=False):
                old.copy_(new)


class _Functions(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})
