"""Unpacks the source files of a wheel or an sdist, within the limits."""

import gzip
import io
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from ascend_patches.drift import limits
from ascend_patches.errors import PatchError, summarise

_DAMAGE = (
    *(OSError, EOFError, ValueError, NotImplementedError, RecursionError),
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error),
)


def unpack(path: Path, folder: Path) -> None:
    try:
        if not path.is_file():
            raise ValueError("not a plain file")
        (_unpack_wheel if path.suffix in (".whl", ".zip") else _unpack_sdist)(path, folder)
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


class _Sdist(gzip.GzipFile):
    """tarfile does the same with the header of a long name."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > limits.MAX_FILE:
            raise limits.too_large(self.name, limits.MAX_FILE, "for one header")
        return super().read(size)


def _unpack_wheel(path: Path, folder: Path) -> None:
    with _Wheel(path) as file, zipfile.ZipFile(file) as wheel:
        limits.check_listing(path, ((one.filename, one.file_size) for one in wheel.infolist()))
        kept = [one for one in wheel.infolist() if one.filename.endswith(limits.SOURCE_FILES)]
        # zipfile unpacks the other methods with no bound.
        if any(one.compress_type > zipfile.ZIP_DEFLATED or one.flag_bits & 1 for one in kept):
            raise ValueError("it is encrypted, or packed as no wheel is")
        wheel.extractall(folder, kept)


def _unpack_sdist(path: Path, folder: Path) -> None:
    def listing(sdist: tarfile.TarFile) -> Iterator[tuple[str, int]]:
        for member in sdist:
            if member.offset + member.size > limits.MAX_SDIST:
                raise limits.too_large(path, limits.MAX_SDIST, "for an unpacked sdist")
            yield member.name, member.size

    with _Sdist(path) as file, tarfile.open(fileobj=file, mode="r:") as sdist:
        limits.check_listing(path, listing(sdist))
        kept = [one for one in sdist if one.isfile() and one.name.endswith(limits.SOURCE_FILES)]
        sdist.extractall(folder, kept, filter="data")
