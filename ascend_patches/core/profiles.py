"""What each kind of device can do, and how kernels are tiled for it."""

from dataclasses import dataclass, replace

ASCEND_GRID_LIMIT = 65_535


@dataclass(frozen=True)
class Tiling:
    """Block sizes in elements. The offline compile holds Ascend's to its 192 KiB buffer."""

    cores: int  # used when there is no driver to ask
    warps_per_core: int  # 1 where a core runs one program at a time
    gather: int  # Ascend loops over a gather's lanes one by one, so it wants few
    dense: int
    listing: int  # a tile of the vocabulary whose tokens one program lists, one by one
    rotary: int
    # A request goes to the dense sweep once it has seen this share of the vocabulary.
    sparse_share: float
    # CANN gives a scatter along longer rows to the slow AI CPU, which copies the whole tensor.
    scatter: int = 1 << 19


@dataclass(frozen=True)
class Profile:
    name: str
    capabilities: frozenset[str]
    tiling: Tiling


# No chip has measured this sparse_share: `ascend-patches bench --save` replaces it.
_ASCEND_TILING = Tiling(
    cores=40,
    warps_per_core=1,
    gather=128,
    dense=2048,
    listing=2048,
    rotary=2048,
    sparse_share=1 / 128,
)
_GPU_TILING = Tiling(
    cores=132,
    warps_per_core=64,
    gather=128,
    dense=1024,
    listing=256,
    rotary=2048,
    sparse_share=1 / 24,
)
_910B = Profile("910b", frozenset({"ascend", "triton", "grid_limit"}), _ASCEND_TILING)

PROFILES = {
    profile.name: profile
    for profile in (
        _910B,
        replace(_910B, name="910c"),
        replace(_910B, name="950"),
        replace(_910B, name="960"),
        Profile("310p", frozenset({"ascend"}), replace(_ASCEND_TILING, scatter=47_104)),
        Profile("cuda", frozenset({"triton"}), _GPU_TILING),
        Profile("cpu", frozenset(), _ASCEND_TILING),
    )
}
# It may well run Triton, so others' launches are still kept inside the limit.
UNKNOWN_ASCEND = Profile("unknown", frozenset({"ascend", "grid_limit"}), _ASCEND_TILING)

# What a registry entry may ask for, worded to follow "needs".
CAPABILITIES = {
    "ascend": "an Ascend chip",
    "triton": "a working Triton",
    "grid_limit": "a chip that limits Triton's launch grid",
    "cann_libdevice": "triton-ascend's libdevice",
    "vllm_ascend": "the vllm-ascend plugin",
}

# Chip names as the driver gives them, and families as vllm-ascend's build records them.
_NAME_PREFIXES = {
    "ascend910b": "910b",
    "ascend910_93": "910c",
    "ascend910c": "910c",
    "ascend910_95": "950",
    "ascend950": "950",
    "ascend960": "960",
    "ascend310p": "310p",
    "a2": "910b",
    "a3": "910c",
    "a5": "950",
    "a6": "960",
    "_310p": "310p",
}


def profile_of_chip(name: str) -> Profile:
    for prefix, profile in _NAME_PREFIXES.items():
        if name.lower().startswith(prefix):
            return PROFILES[profile]
    return UNKNOWN_ASCEND
