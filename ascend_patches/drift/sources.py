"""Finds vLLM and vllm-ascend in a folder, a wheel or an sdist. Nothing in them is run."""

import importlib.metadata
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from packaging.version import Version

from ascend_patches.core.facts import TITLES
from ascend_patches.drift import archives, limits
from ascend_patches.drift.download import download, release_named
from ascend_patches.drift.package import Package
from ascend_patches.errors import PatchError


def open_sources(texts: Sequence[str], scratch: str) -> dict[str, tuple[str, Package]]:
    """Open one build of each package at most, and keep what the user called it."""
    for text in texts:
        if not is_path(text):
            release_named(text)  # a slip in the last must not cost a download of the first
    found: dict[str, tuple[str, Package]] = {}
    for text in texts:
        for package in open_source(text, scratch):
            if package.name in found:
                raise PatchError(
                    f"{found[package.name][0]} and {text} both hold {TITLES[package.name]}. Give "
                    "one build of each package. A bare version means vLLM, so write "
                    "vllm-ascend==VERSION for the other; to compare two builds, use --against."
                )
            found[package.name] = text, package
    return {name: found[name] for name in TITLES if name in found}


def open_source(text: str, scratch: str) -> list[Package]:
    """Open what the user named as VERSION, WHEEL or DIR. An archive is unpacked in `scratch`."""
    folder = Path(os.path.expanduser(text))
    if not folder.is_dir():
        path, folder = folder, Path(tempfile.mkdtemp(dir=scratch))
        with tempfile.TemporaryDirectory(dir=scratch) as downloads:
            archive = path if is_path(text) else download(*release_named(text), Path(downloads))
            archives.unpack(archive, folder)
    if found := list(_in_folder(folder.resolve())):
        return found
    raise PatchError(
        f"{text} holds neither vllm/__init__.py nor vllm_ascend/__init__.py. Give a wheel, "
        "an sdist, a checkout or a site-packages folder; for an editable install, its checkout."
    )


def is_path(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))


def _in_folder(path: Path) -> Iterator[Package]:
    for name in TITLES:
        if (path / "__init__.py").is_file():
            marks = [path / "__init__.py"] if path.name == name else []
        else:
            # vllm-ascend's images keep both checkouts side by side in one folder.
            marks = [*path.glob(f"{name}/__init__.py")] or [*path.glob(f"*/{name}/__init__.py")]
        if len(marks) > 1:
            raise PatchError(
                f"{path} holds {len(marks)} copies of {TITLES[name]}. Name one, such as "
                f"{min(marks).parent.parent}."
            )
        if marks:
            root = marks[0].parent.parent
            files = chain((root / name).rglob("*"), root.glob(f"{name}[-.]*/*"), root.glob("PKG*"))
            limits.check_listing(root / name, (_entry(file, root) for file in files))
            yield Package(name, version_in(root, name), root)


def _entry(file: Path, root: Path) -> tuple[str, int]:
    return file.relative_to(root).as_posix(), file.stat().st_size if os.path.isfile(file) else 0


def version_in(root: Path, name: str) -> Version | None:
    records = [*importlib.metadata.distributions(name=name, path=[str(root)])]
    if (root / "PKG-INFO").is_file():
        records = [importlib.metadata.Distribution.at(root)]
    # A broken upgrade leaves two records, and only the code can say which is true.
    with suppress(ValueError, TypeError, KeyError):
        (record,) = records
        return Version(record.version)
    with suppress(ValueError, OSError):
        text = (root / name / "_version.py").read_text()
        (stated,) = re.findall(r"^__version__\b[^'\"\n]*['\"]([^'\"\n]+)", text, re.MULTILINE)
        return Version(stated)
    return None
