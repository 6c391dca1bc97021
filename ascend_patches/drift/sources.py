"""Finds vLLM and vllm-ascend in a folder, a wheel or an sdist. Nothing in them is run."""

import email
import importlib.util
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ascend_patches.drift.download import download, release_named
from ascend_patches.drift.package import TITLES, Package, Reader
from ascend_patches.errors import PatchError, summarise

_KEPT = (".py", "METADATA", "PKG-INFO")


def open_source(text: str) -> list[Package]:
    """Open what the user named as VERSION, WHEEL or DIR."""
    if is_path(text):
        return open_path(Path(text).expanduser())
    name, version = release_named(text)
    with tempfile.TemporaryDirectory(prefix="ascend-patches-") as folder:
        return open_path(download(name, version, Path(folder)))


def is_path(text: str) -> bool:
    return bool(text) and Path(text).expanduser().exists()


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
    root = folder.parent
    paths = [*folder.rglob("*.py"), *root.glob(f"{name}-*/METADATA"), *root.glob("PKG-INFO")]
    files = {path.relative_to(root).as_posix(): path.read_bytes for path in paths}
    return _package(name, files, folder)


def _in_archive(path: Path) -> Iterator[Package]:
    try:
        contents = dict(_members(path))
    except (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error) as error:
        raise PatchError(
            f"{path} is not a readable wheel or sdist ({summarise(error)}). Download it again."
        ) from None
    files = {file: partial(bytes, content) for file, content in contents.items()}
    return (_package(name, files) for name in TITLES if f"{name}/__init__.py" in files)


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    if path.suffix in (".whl", ".zip"):
        with zipfile.ZipFile(path) as wheel:
            yield from ((n, wheel.read(n)) for n in wheel.namelist() if n.endswith(_KEPT))
        return
    with tarfile.open(path) as sdist:
        for member in sdist:
            if member.isfile() and member.name.endswith(_KEPT):
                content = sdist.extractfile(member)
                assert content is not None
                yield member.name.partition("/")[2], content.read()


def _package(name: str, files: Mapping[str, Reader], folder: Path | None = None) -> Package:
    sources = {f: read for f, read in files.items() if fnmatch(f, f"{name}/*.py")}
    return Package(name, _version(name, files), sources, folder)


def _version(name: str, files: Mapping[str, Reader]) -> Version | None:
    records = [f for f in files if f == "PKG-INFO" or fnmatch(f, f"{name}-*.dist-info/METADATA")]
    stated = []
    # A broken upgrade leaves two records, and only the code can say which is true.
    if len(records) == 1:
        stated.append(email.message_from_bytes(files[records[0]]()).get("Version", ""))
    if read := files.get(f"{name}/_version.py"):
        text = read().decode(errors="replace")
        stated += re.findall(r"^__version__\b.*=\s*['\"](.+?)['\"]", text, re.MULTILINE)
    for text in stated:
        try:
            return Version(text)
        except InvalidVersion:
            continue
    return None
