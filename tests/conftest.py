"""Set-up for every suite. A test for another release is left out, never skipped."""

import os
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

os.environ["VLLM_NO_USAGE_STATS"] = "1"
# A tuning file of the developer's own must not reach the tests.
os.environ["XDG_CONFIG_HOME"] = str(Path(__file__).parent / "no-such-folder")
# Nor may a self-check's verdict from an earlier run. The models keep their usual cache.
os.environ.setdefault(
    "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface"))
)
_CACHE = tempfile.TemporaryDirectory(prefix="ascend-patches-tests-")
os.environ["XDG_CACHE_HOME"] = _CACHE.name
# triton-ascend is only installed to compile.
if not (Path("/dev/nvidiactl").exists() or any(metadata.distributions(name="triton-ascend"))):
    os.environ.setdefault("TRITON_INTERPRET", "1")
    # Keeps vLLM's HAS_TRITON true with no driver.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")


def _release_of(package):
    try:
        return Version(Version(metadata.version(package)).base_version)
    except metadata.PackageNotFoundError:
        return None


def pytest_collection_modifyitems(config, items):
    releases = {package: _release_of(package) for package in ("vllm", "vllm_ascend")}

    def applies(item):
        return all(
            release is not None and release in SpecifierSet(marker.args[0])
            for package, release in releases.items()
            for marker in item.iter_markers(package)
        )

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
