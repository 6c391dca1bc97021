"""One build of vLLM or vllm-ascend, as source text."""

import ast
import os
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.version import Version

from ascend_patches.core.facts import TITLES
from ascend_patches.drift import limits
from ascend_patches.errors import PatchError, summarise


@dataclass(eq=False)
class Package:
    name: str
    version: Version | None
    # It holds the package's folder. A file is named from here down: `vllm/envs.py`.
    root: Path
    # What has been parsed. A server drops it with the package; a global cache would keep it.
    cache: dict[object, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{TITLES[self.name]} {self.version or 'of no stated version'}"

    def file_of(self, module: str) -> str | None:
        stem = module.replace(".", "/")
        files = (f"{stem}/__init__.py", f"{stem}.py") if stem.split("/")[0] == self.name else ()
        return next((file for file in files if os.path.isfile(self.root / file)), None)

    @cached_property
    def texts(self) -> dict[str, bytes]:
        paths = filter(os.path.isfile, (self.root / self.name).rglob("*.py"))
        files = (path.relative_to(self.root).as_posix() for path in paths)
        return {file: self.read(file) for file in files}

    def read(self, file: str) -> bytes:
        try:
            return (self.root / file).read_bytes()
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
