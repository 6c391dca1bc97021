"""Runs a peer's own code from its released source, without installing it or its dependencies.

    upstream = Peer(vllm="0.35.0")
    apply_penalties = upstream.get("vllm.v1.worker.gpu.sample.penalties:apply_penalties")

Only the definitions that a name needs are executed, so several releases can share one process.
"""

import __future__

import ast
import builtins
import copy
import functools
import importlib.util
import logging
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl

FOLDER = Path(__file__).parent.parent / ".peers"
# The newest releases, the newest wheels that have a V1 sampler, and those with faults that we fix.
RELEASES = (
    *(("vllm", version) for version in ("0.35.0", "0.33.0", "0.26.0")),
    *(("vllm-ascend", version) for version in ("0.35.0rc1", "0.26.0rc1", "0.23.0", "0.13.0")),
)
_unpacked = tempfile.TemporaryDirectory()


@functools.cache
def source_of(package: str, version: str) -> Path:
    archive = FOLDER / f"{package}-{version}.zip"
    if not archive.exists():
        raise SystemExit(f"{archive} is missing. Run `python -m benchmarks.prepare TEXT` first.")
    root = Path(_unpacked.name, archive.stem)
    with zipfile.ZipFile(archive) as sources:
        sources.extractall(root)
    # Only Ascend's compiler takes an integer as a condition. Triton reads kernels from the file.
    for file in root.glob("vllm_ascend/worker/v2/sample/bad_words.py"):
        file.write_text(re.sub(r"(and|if) match:", r"\1 match != 0:", file.read_text()))
    return root


def _device_view(pinned: torch.Tensor) -> torch.Tensor:
    """What vLLM's compiled operator does: let kernels read pinned host memory in place."""
    if not pinned.is_pinned():
        return pinned
    interface = {**pinned.numpy().__array_interface__, "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


class _SamplingParams(SimpleNamespace):
    """The real class needs msgspec and a tokenizer, and a step only reads its fields."""

    top_k, top_p, min_p, min_tokens, ignore_eos = 0, 1.0, 0.0, 0, False
    seed = logprobs = prompt_logprobs = logprob_token_ids = logit_bias = allowed_token_ids = None
    thinking_token_budget = structured_outputs = extra_args = None

    @property
    def bad_words_token_ids(self) -> Any:
        return self._bad_words_token_ids

    @property
    def sampling_type(self) -> int:
        """As vLLM's enum has it: greedy, random, or seeded."""
        return 0 if not self.temperature else 1 if self.seed is None else 2


def _device_names() -> dict[str, Any]:
    """The names through which peers reach their platform, answered for this machine."""
    on_gpu = torch.cuda.is_available()
    cores = torch.cuda.get_device_properties(0).multi_processor_count if on_gpu else 4
    return {
        "triton": triton,
        "tl": tl,
        "HAS_TRITON": True,
        "PIN_MEMORY": on_gpu,
        "is_pin_memory_available": lambda: on_gpu,
        "is_uva_available": lambda: True,
        "get_accelerator_view_from_cpu_tensor": _device_view,
        "current_platform": SimpleNamespace(is_rocm=lambda: False),
        "SamplingParams": _SamplingParams,
        "get_current_vllm_config": lambda: None,
        "logger": mock.Mock(spec=[*dir(logging.Logger), "warning_once", "debug_once"]),
        "envs": SimpleNamespace(VLLM_MAX_NUM_BAD_WORDS=128, VLLM_MAX_BAD_WORDS_TOTAL_TOKENS=1024),
        # A GPU needs many programs a core to be busy; an NPU, one.
        "get_vectorcore_num": lambda: cores * 16,
        "get_ascend_config": lambda: SimpleNamespace(enable_reduce_sample=False),
    }


class _ForGpu(ast.NodeTransformer):
    """Drops the launch option that only triton-ascend knows."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        node.keywords = [keyword for keyword in node.keywords if keyword.arg != "multibuffer"]
        return self.generic_visit(node)


class Peer:
    """`names` answers a global name in every module. `methods` trims a class to those methods."""

    def __init__(
        self,
        names: Mapping[str, Any] | None = None,
        methods: Mapping[str, tuple[str, ...]] | None = None,
        **versions: str,
    ) -> None:
        self._roots = {name: source_of(name.replace("_", "-"), v) for name, v in versions.items()}
        self._names = {**_device_names(), **(names or {})}
        self._methods = methods or {}
        self.modules: dict[str, ModuleType] = {}
        self._started: set[tuple[str, str]] = set()

    def get(self, symbol: str) -> Any:
        module, name = symbol.split(":")
        self._define(module, name)
        return getattr(self.modules[module], name)

    def _file(self, module: str) -> Path:
        path = self._roots[module.partition(".")[0]].joinpath(*module.split("."))
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")

    def _define(self, module: str, name: str) -> None:
        if module not in self.modules:
            self.modules[module] = ModuleType(module)
            hooked = {**vars(builtins), "__import__": self._import}
            vars(self.modules[module]).update(__builtins__=hooked)
        namespace = vars(self.modules[module])
        if (module, name) in self._started:
            return
        self._started.add((module, name))
        if name in self._names:
            namespace[name] = self._names[name]
            return
        node = _definitions(self._file(module)).get(name)
        if isinstance(node, ast.ImportFrom) and (home := self._home_of(node, module)):
            original = next(a.name for a in node.names if (a.asname or a.name) == name)
            namespace[name] = self.get(f"{home}:{original}")
        elif node is not None:
            node = _ForGpu().visit(self._trimmed(node))
            for needed in _names_read_by(node):
                self._define(module, needed)
            future = __future__.annotations.compiler_flag
            code = compile(ast.Module([node], []), self._file(module), "exec", future)
            # Dataclasses and Triton look a definition's module up by its name.
            sys.modules[module] = self.modules[module]
            exec(code, namespace)

    def _home_of(self, node: ast.ImportFrom, module: str) -> str | None:
        """Name the imported module, if it is a peer's."""
        package = module if self._file(module).stem == "__init__" else module.rpartition(".")[0]
        home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return home if home.partition(".")[0] in self._roots else None

    def _trimmed(self, node: ast.stmt) -> ast.stmt:
        if not (isinstance(node, ast.ClassDef) and node.name in self._methods):
            return node
        trimmed = copy.copy(node)
        trimmed.body = [n for n in node.body if getattr(n, "name", "") in self._methods[node.name]]
        trimmed.bases = [base for base in node.bases if getattr(base, "id", "") in self._methods]
        trimmed.decorator_list = []
        return trimmed

    def _import(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] not in self._roots:
            return __import__(name, *args, **kwargs)
        return SimpleNamespace(**{wanted: self.get(f"{name}:{wanted}") for wanted in args[2]})


@functools.cache
def _definitions(file: Path) -> dict[str, ast.stmt]:
    found: dict[str, ast.stmt] = {}
    for top in ast.parse(file.read_bytes()).body:
        guarded = isinstance(top, ast.If) and getattr(top.test, "id", "") == "HAS_TRITON"
        found.update(_bindings(top.body if isinstance(top, ast.If) and guarded else [top]))
    return found


def _bindings(statements: list[ast.stmt]) -> dict[str, ast.stmt]:
    found: dict[str, ast.stmt] = {}
    for node in statements:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Import | ast.ImportFrom):
            found.update({(a.asname or a.name).partition(".")[0]: node for a in node.names})
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found.update({t.id: node for t in targets if isinstance(t, ast.Name)})
    return found


def _names_read_by(node: Any) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, list):
        for item in node:
            yield from _names_read_by(item)
    elif isinstance(node, ast.AST):
        for field, child in ast.iter_fields(node):
            if field not in ("annotation", "returns"):
                yield from _names_read_by(child)
