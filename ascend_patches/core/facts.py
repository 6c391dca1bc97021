"""What is known about a machine, as plain values."""

import re
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from ascend_patches.core.profiles import Profile
from ascend_patches.core.registry.records import Symbol
from ascend_patches.errors import PatchError

TITLES = {"vllm": "vLLM", "vllm_ascend": "vllm-ascend"}


@dataclass(frozen=True)
class Read(Symbol):
    """A name under `uses`. It is pinned by its shape, apart from a target of the same name."""


@dataclass(frozen=True)
class Build:
    """One copy of vLLM or vllm-ascend."""

    package: str
    label: str  # the version that it gives itself
    release: Version  # what it is taken for
    # The variable that names its release, if one does.
    stated_by: str = ""
    # If its code was read: the pinned release that it was compared with, and what differs.
    pin: Version | None = None
    changed: frozenset[Symbol] = frozenset()

    def __str__(self) -> str:
        name = f"{TITLES[self.package]} {self.label or 'of no stated version'}"
        return f"{name} (taken for {self.release})" if self.is_mislabelled else name

    @property
    def is_mislabelled(self) -> bool:
        return self.release != release_of(self.label)


@dataclass(frozen=True)
class Facts:
    # The releases that the gates go by. `builds` has the labels.
    vllm: Version | None
    profile: Profile | None
    vllm_ascend: Version | None = None
    cann: Version | None = None
    chip: str = ""
    # Until the runtime may be asked, `chip` is only the family that vllm-ascend was built for.
    chip_is_named: bool = True
    # The chip is real, so an unknown CANN version cannot be assumed to be new enough.
    detected: bool = False
    # What the user should hear of once, with its cure.
    problems: tuple[str, ...] = ()
    builds: tuple[Build, ...] = ()

    @property
    def capabilities(self) -> frozenset[str]:
        of_device = self.profile.capabilities if self.profile else frozenset()
        return of_device | {"vllm_ascend"} if self.vllm_ascend else of_device

    def build(self, package: str) -> Build | None:
        release = getattr(self, package)
        plain = Build(package, str(release), release) if release else None
        return next((build for build in self.builds if build.package == package), plain)


def base_release(text: str, origin: str, cure: str = "Name a release such as 0.26.0.") -> Version:
    """Drop rc, dev, post and local parts: `0.26.0rc1` is neither `>=0.26` nor `<0.26`."""
    try:
        return Version(Version(text).base_version)
    except InvalidVersion:
        raise PatchError(f"{origin} is {text!r}, which is not a version. {cure}") from None


def release_of(label: str) -> Version:
    """A source tree that was never built says "dev", which tells as little as 0.0.0."""
    try:
        return base_release(label, "")
    except PatchError:
        return Version("0.0.0")


def is_untagged(release: Version) -> bool:
    """A clone without tags builds as 0.1.devN or 0.0.0."""
    return release.release < (0, 2)


def cann_release(text: str) -> Version | None:
    """CANN writes 8.3.RC1, 8.2.RC1.alpha002 and 9.1.T560. Only the leading numbers count."""
    match = re.fullmatch(r"v?(\d+(?:\.\d+)*)(?:[.+_-]?[a-z].*|[.+_-].*)?", text.strip(), re.I)
    return Version(match[1]) if match else None
