"""What is known about a machine, as plain values."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from ascend_patches.core.profiles import Profile
from ascend_patches.errors import PatchError

_NAME_A_RELEASE = (
    "Name a release such as 0.26.0; for a source build of vLLM, set VLLM_VERSION to the release "
    "that it follows."
)


@dataclass(frozen=True)
class Facts:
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
    why_no_vllm: str = "vLLM is not installed"

    @property
    def capabilities(self) -> frozenset[str]:
        of_device = self.profile.capabilities if self.profile else frozenset()
        return of_device | {"vllm_ascend"} if self.vllm_ascend else of_device


def base_release(text: str, origin: str, cure: str = _NAME_A_RELEASE) -> Version:
    """Drop rc, dev, post and local parts: `0.26.0rc1` is neither `>=0.26` nor `<0.26`."""
    try:
        return Version(Version(text).base_version)
    except InvalidVersion:
        raise PatchError(f"{origin} is {text!r}, which is not a version. {cure}") from None
