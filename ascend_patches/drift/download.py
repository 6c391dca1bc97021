"""Fetches a release through pip, so that the user's index settings hold. Nothing is built."""

import errno
import re
import resource
import subprocess
import sys
import urllib.request
from http.client import HTTPException
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ascend_patches.core.facts import TITLES
from ascend_patches.drift import limits
from ascend_patches.errors import PatchError, summarise

# The Python source is the same in every wheel of a release, so ask for what upstream builds.
_SYSTEMS = ("linux", "manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 45)))
_ANY_WHEEL = (
    "--disable-pip-version-check",
    *("--only-binary=:all:", "--python-version=3.11", "--ignore-requires-python"),
    *(f"--platform={system}_{cpu}" for cpu in ("x86_64", "aarch64") for system in _SYSTEMS),
)


def release_named(text: str) -> tuple[str, Version]:
    name, _, version = text.rpartition("==")
    name = name.strip().lower().replace("-", "_") or "vllm"
    try:
        if name in TITLES:
            return name, Version(version)
    except InvalidVersion:
        pass
    raise PatchError(
        f"{text!r} is neither a file, a folder nor a release. Give a vLLM version such as "
        "0.26.0, vllm-ascend==0.23.0, or the path of a wheel, an sdist or a folder."
    )


def download(name: str, version: Version, folder: Path) -> Path:
    # A label such as +empty marks a private build, which no public index serves.
    wanted = f"{name.replace('_', '-')}=={version.public}"
    print(f"Fetching {wanted} with pip...", file=sys.stderr)
    log = folder / "pip.log"
    options = ("--no-deps", "--retries=1", f"--dest={folder}", f"--log={log}", *_ANY_WHEEL)
    pip = subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, wanted],
        stdout=sys.__stderr__ if sys.stderr.isatty() else subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=_limit_file_size,
    )
    if f"[Errno {errno.EFBIG}]" in pip.stderr:
        raise limits.too_large(wanted, limits.MAX_DOWNLOAD, "for a download")
    if pip.returncode == 0:
        return next(folder.glob("*.whl"))
    # pip runs the setup.py of any sdist that it downloads, so we take only the link from it.
    sdist = rf"{name.replace('_', '[-_]')}-{re.escape(version.public)}(\.0)*\.tar\.gz"
    links = log.read_text(errors="replace") if log.exists() else ""
    if link := re.search(rf"\b(https?|file)://\S*/{sdist}", links):
        return _fetch(link[0], folder / "sdist.tar.gz")
    raise PatchError(
        f"pip cannot fetch {wanted}: {' '.join(pip.stderr.split())} Check the version and `pip "
        "config list`. For a source build, give its folder. On a host with no index or no pip, "
        "download the wheel or sdist on another machine, and give drift that file."
    )


def _limit_file_size() -> None:
    """pip has no option for it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    if soft == resource.RLIM_INFINITY or soft > limits.MAX_DOWNLOAD:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limits.MAX_DOWNLOAD, hard))


def _fetch(url: str, path: Path) -> Path:
    try:
        with urllib.request.urlopen(url, timeout=60) as response, path.open("wb") as file:
            stated = int(response.headers.get("Content-Length", 0))
            while chunk := response.read(1 << 20):
                if max(stated, file.tell() + len(chunk)) > limits.MAX_DOWNLOAD:
                    raise limits.too_large(url, limits.MAX_DOWNLOAD, "for a download")
                file.write(chunk)
    except (OSError, ValueError, HTTPException) as error:
        raise PatchError(
            f"this release has only an sdist, and {url} cannot be fetched ({summarise(error)}). "
            "Download it yourself, and give drift that file."
        ) from None
    return path
