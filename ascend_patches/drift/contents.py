"""Lists the source files of a folder, a wheel or an sdist, within the limits."""

import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ascend_patches.drift import limits
from ascend_patches.drift.package import Reader
from ascend_patches.errors import PatchError, summarise

_KEPT = (".py", "METADATA", "PKG-INFO")
_DAMAGE = (
    *(OSError, EOFError, ValueError, NotImplementedError, RecursionError),
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
)


def of_folder(folder: Path) -> dict[str, Reader]:
    """A package's folder, and the records beside it that state its version."""
    root, tally = folder.parent, limits.Tally(folder)
    names = [*map(str, root.glob(f"{folder.name}-*/METADATA")), str(root / "PKG-INFO")]
    for parent, folders, files in os.walk(folder):
        tally.add_entries(len(folders) + len(files))
        if parent.count(os.sep) - str(folder).count(os.sep) > limits.MAX_FOLDER_DEPTH:
            raise limits.refusal(folder, limits.MAX_FOLDER_DEPTH, "nested folders")
        names += (os.path.join(parent, file) for file in files if file.endswith(".py"))
    readers: dict[str, Reader] = {}
    # A pipe or a device would never end.
    for name in filter(os.path.isfile, names):
        inner = name.removeprefix(str(root)).lstrip(os.sep).replace(os.sep, "/")
        tally.add_source(inner, os.path.getsize(name))
        readers[inner] = partial(_read, name)
    return readers


def _read(name: str) -> bytes:
    return Path(name).read_bytes()


def of_archive(path: Path) -> dict[str, Reader]:
    members = _of_wheel if path.suffix in (".whl", ".zip") else _of_sdist
    try:
        if not path.is_file():
            raise ValueError("not a plain file")
        return {name: partial(bytes, content) for name, content in members(path)}
    except _DAMAGE as error:
        raise PatchError(
            f"{path} is not a readable wheel or sdist ({summarise(error)}). Download it again."
        ) from None


class _Wheel(io.FileIO):
    """zipfile takes the whole index in one read, before it can say how many files there are."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > limits.MAX_INDEX:
            raise limits.too_large(self.name, limits.MAX_INDEX, "for an archive's index")
        return super().read(size)


def _of_wheel(path: Path) -> Iterator[tuple[str, bytes]]:
    tally = limits.Tally(path)
    with _Wheel(path) as file, zipfile.ZipFile(file) as wheel:
        tally.add_entries(len(wheel.infolist()))
        kept = [member for member in wheel.infolist() if member.filename.endswith(_KEPT)]
        for member in kept:
            tally.add_source(member.filename, member.file_size)
            # zipfile unpacks the other methods with no bound.
            if member.compress_type > zipfile.ZIP_DEFLATED or member.flag_bits & 1:
                raise ValueError(f"{member.filename} is encrypted, or packed as no wheel is")
        for member in kept:
            with wheel.open(member) as content:
                # The index may understate the size.
                yield member.filename, content.read(member.file_size + 1)


def _of_sdist(path: Path) -> Iterator[tuple[str, bytes]]:
    tally = limits.Tally(path)

    class Header(tarfile.TarInfo):
        def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
            """tarfile's hook for subclasses. It also sees the hidden headers of long names."""
            tally.add_entries()
            _check_end(path, self.offset + self.size)
            if not self.isfile() and self.size > limits.MAX_FILE:
                raise limits.too_large(path, limits.MAX_FILE, "for one header")
            member: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
            return member

    with tarfile.open(path, tarinfo=Header) as sdist:
        for member in sdist:
            _check_end(path, member.offset + member.size)  # a hidden header may restate the size
            if member.isfile() and member.name.endswith(_KEPT):
                tally.add_source(member.name, member.size)
                content = sdist.extractfile(member)
                assert content is not None
                yield member.name.partition("/")[2], content.read()


def _check_end(path: Path, end: int) -> None:
    if end > limits.MAX_SDIST:
        raise limits.too_large(path, limits.MAX_SDIST, "for an unpacked sdist")
