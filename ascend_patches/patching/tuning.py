"""The file in which `bench --save` keeps what it measured on a chip."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ascend_patches.core import files, settings
from ascend_patches.core.facts import Facts
from ascend_patches.core.profiles import Profile
from ascend_patches.errors import LimitError, PatchError

_FORMAT = 1


def path_of(environ: Mapping[str, str]) -> Path:
    config = settings.path(environ, "XDG_CONFIG_HOME", "~/.config")
    return settings.path(environ, "ASCEND_PATCHES_TUNING", f"{config}/ascend_patches/tuning.json")


def chip_of(facts: Facts) -> str:
    """A profile on another device has a name of its own, which no real chip will accept."""
    assert facts.profile is not None
    return facts.chip or f"{facts.profile.name} profile, no NPU"


def save(path: Path, chip: str, sparse_share: float) -> None:
    content = {"format": _FORMAT, "chip": chip, "sparse_share": sparse_share}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(path, content)
    except OSError as error:
        raise PatchError(f"cannot save {path}: {error.strerror}. Choose another path.") from None


def load(path: Path, chip: str) -> float:
    """Return the saved share of the vocabulary at which the dense sweep takes over."""
    try:
        content = files.read_json(path)
        version = content["format"]
        if version != _FORMAT:
            raise PatchError(f"it has format {version!r}, and this release reads format {_FORMAT}")
        if content["chip"] != chip:
            raise PatchError(f"it was measured on {content['chip']!r}, and this is {chip!r}")
        share = content["sparse_share"]
        if type(share) not in (int, float) or not 0 <= share <= 1:
            raise ValueError(f"sparse_share is {share!r}, not a number from 0 to 1")
    except LimitError:
        raise
    except PatchError as error:
        problem = str(error)
    except OSError as error:
        problem = f"it cannot be read ({error.strerror})"
    except KeyError as error:
        problem = f"it is damaged ({error} is missing)"
    except (ValueError, TypeError) as error:
        problem = f"it is damaged ({error})"
    else:
        return float(share)
    raise PatchError(
        f"the tuning file {path} is refused: {problem}. "
        "Run `ascend-patches bench --save` on this chip, or delete the file."
    )


def tuned(facts: Facts, environ: Mapping[str, str]) -> Profile:
    """Return the machine's profile with the saved measurement in it, if there is one."""
    profile, path = facts.profile, path_of(environ)
    assert profile is not None
    # Path.exists raises where the home folder is closed to us.
    if not (environ.get("ASCEND_PATCHES_TUNING") or os.path.exists(path)):
        return profile
    share = load(path, chip_of(facts))
    return replace(profile, tiling=replace(profile.tiling, sparse_share=share))
