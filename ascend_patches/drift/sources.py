"""Finds vLLM and vllm-ascend in a folder, a wheel or an sdist. Nothing in them is run."""

import email
import fnmatch
import importlib.util
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from ascend_patches.drift import contents
from ascend_patches.drift.download import download, release_named
from ascend_patches.drift.package import TITLES, Package, Reader
from ascend_patches.errors import PatchError


def open_sources(texts: Sequence[str]) -> dict[str, tuple[str, Package]]:
    """Open one build of each package at most, and keep what the user called it."""
    for text in texts:
        if not is_path(text):
            release_named(text)  # a slip in the last must not cost a download of the first
    found: dict[str, tuple[str, Package]] = {}
    for text in texts:
        for package in open_source(text):
            if package.name in found:
                raise PatchError(
                    f"{found[package.name][0]} and {text} both hold {TITLES[package.name]}. Give "
                    "one build of each package. A bare version means vLLM, so write "
                    "vllm-ascend==VERSION for the other; to compare two builds, use --against."
                )
            found[package.name] = text, package
    return {name: found[name] for name in TITLES if name in found}


def open_source(text: str) -> list[Package]:
    """Open what the user named as VERSION, WHEEL or DIR."""
    if is_path(text):
        return open_path(Path(text).expanduser())
    name, version = release_named(text)
    with tempfile.TemporaryDirectory(prefix="ascend-patches-") as folder:
        return open_path(download(name, version, Path(folder)))


def is_path(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))


def open_path(path: Path) -> list[Package]:
    found = list(_in_folder(path.resolve()) if path.is_dir() else _in_archive(path))
    if not found:
        raise PatchError(
            f"{path} holds neither vllm/__init__.py nor vllm_ascend/__init__.py. Give a wheel, "
            "an sdist, a checkout or a site-packages folder; for an editable install, its checkout."
        )
    return found


def installed(name: str) -> Package | None:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        return None
    return _at(name, Path(spec.origin).resolve().parent)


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
            yield _at(name, marks[0].parent)


def _at(name: str, folder: Path) -> Package:
    return _package(name, contents.of_folder(folder), folder)


def _in_archive(path: Path) -> Iterator[Package]:
    files = contents.of_archive(path)
    return (_package(name, files) for name in TITLES if f"{name}/__init__.py" in files)


def _package(name: str, files: Mapping[str, Reader], folder: Path | None = None) -> Package:
    sources = {
        f: read for f, read in files.items() if f.startswith(f"{name}/") and f.endswith(".py")
    }
    return Package(name, _version(name, files), sources, folder)


def _version(name: str, files: Mapping[str, Reader]) -> Version | None:
    records = fnmatch.filter(files, f"{name}-*.dist-info/METADATA") + fnmatch.filter(
        files, "PKG-INFO"
    )
    stated = []
    # A broken upgrade leaves two records, and only the code can say which is true.
    if len(records) == 1:
        stated.append(email.message_from_bytes(files[records[0]]()).get("Version", ""))
    if read := files.get(f"{name}/_version.py"):
        text = read().decode(errors="replace")
        stated += re.findall(r"^__version__\b[^'\"\n]*['\"]([^'\"\n]+)", text, re.MULTILINE)
    for text in stated:
        try:
            return Version(text)
        except ValueError:
            continue
    return None
