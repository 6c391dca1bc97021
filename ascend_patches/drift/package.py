"""One build of vLLM or vllm-ascend, as source text."""

import ast
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from ascend_patches.drift import limits
from ascend_patches.errors import PatchError, summarise

TITLES = {"vllm": "vLLM", "vllm_ascend": "vllm-ascend"}
Reader = Callable[[], bytes]


@dataclass(eq=False)
class Package:
    name: str
    version: Version | None
    # By path, from the package's folder down: `vllm/envs.py`.
    files: Mapping[str, Reader]
    folder: Path | None = None
    _texts: dict[str, bytes] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{TITLES[self.name]} {self.version or 'of no stated version'}"

    def file_of(self, module: str) -> str | None:
        stem = module.replace(".", "/")
        return next((f for f in (f"{stem}/__init__.py", f"{stem}.py") if f in self.files), None)

    def read(self, file: str) -> bytes:
        try:
            if file not in self._texts:
                self._texts[file] = self.files[file]()
            return self._texts[file]
        except OSError as error:
            raise PatchError(
                f"cannot read {file} of {self}: {error.strerror}. Make the file readable."
            ) from None

    def parse(self, file: str) -> ast.Module:
        try:
            # Upstream's stray escapes are not the user's concern.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self.read(file), file)
        except (RecursionError, MemoryError):  # the latter is the parser's own stack
            raise limits.too_deep(f"{file} of {self}") from None
        except (SyntaxError, ValueError) as error:
            if str(error).startswith("too many"):  # brackets, or levels of indentation
                raise limits.too_deep(f"{file} of {self}") from None
            raise PatchError(
                f"{file} of {self} does not parse ({summarise(error)}). Fix the file, or "
                "run drift on a Python that this release supports."
            ) from None


def module_of(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
