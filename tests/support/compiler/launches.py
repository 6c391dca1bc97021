"""Every launch that the features make on Ascend: each kernel, dtype and tile size."""

import importlib
from pathlib import Path

from ascend_patches import features
from ascend_patches.core import runtime
from ascend_patches.core.profiles import PROFILES
from tests.support.compiler.toolchain import launches_of


def feature_modules(*patterns):
    folder = Path(features.__file__).parent
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        parts = path.relative_to(folder).with_suffix("").parts
        yield importlib.import_module(".".join((features.__name__, *parts)))


def every_launch():
    runtime.configure(PROFILES["910b"])
    return {
        f"{launch.kernel.__name__}-{name}": launch
        for module in feature_modules("*/compile_cases.py")
        for name, plan, arguments in module.cases()
        for launch in launches_of(plan, *arguments)
    }
