"""Every form of launch that the patches' checks make on Ascend, as `recorder.py` sees them."""

import importlib
import json
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ascend_patches import features
from tests.support.compiler.shapes import Shape
from tests.support.compiler.toolchain import Launch

# The checks need vLLM, whose Triton cannot be installed beside Ascend's. 0.26 has both runners.
_PYTHON = Path(sys.prefix).parent / "vllm026/bin/python"


def feature_modules(*patterns):
    folder = Path(features.__file__).parent
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        parts = path.relative_to(folder).with_suffix("").parts
        yield importlib.import_module(".".join((features.__name__, *parts)))


def every_launch():
    assert _PYTHON.exists(), "the launches are recorded in vllm026: run `tox -e vllm026 --notest`"
    with tempfile.NamedTemporaryFile() as file:
        command = [_PYTHON, "-m", "tests.support.compiler.recorder", file.name]
        subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
        recorded = json.load(file)
    launches = {}
    for number, (kernel, values) in enumerate(recorded):
        arguments = tuple(Shape(value) if isinstance(value, str) else value for value in values)
        name = f"{kernel.partition(':')[2]}-{values[0]}-{number}"
        launches[name] = Launch(pkgutil.resolve_name(kernel), arguments)
    return launches
