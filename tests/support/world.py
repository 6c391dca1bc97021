"""A made-up machine: small packages under vLLM's name, and a site registry that patches them.

Within a test, `import ascend_patches` runs afresh, as it would in a new process.
"""

import importlib
import json
import logging
import os
import sys
import textwrap
import types
from pathlib import Path

import yaml

FIXTURES = Path(__file__).parents[1] / "ut" / "fixtures"
BUILT_IN = Path(__file__).parents[2] / "ascend_patches" / "patch_registry.yaml"
BUILT_IN_IDS = [
    entry["id"] for entry in yaml.load(BUILT_IN.read_bytes(), yaml.CSafeLoader)["patches"]
]

_SCORES = """
    FLAG = True

    def scale(x):
        return 2 * x

    def halve(x):
        return x / 2

    class Scorer:
        def score(self, x):
            return x

        @staticmethod
        def static(x):
            return x

        @classmethod
        def of_class(cls, x):
            return x
"""
_SITE_CODE = """
    def triple(original, x):
        return 3 * x

    def plus_one(original, *args, **kwargs):
        return original(*args, **kwargs) + 1

    def times_ten(original, *args, **kwargs):
        return original(*args, **kwargs) * 10

    def forgetful(x):
        return x

    def too_greedy(original, x, y):
        return x

    def by_name(original, *, x):
        return x

    def divide_by_zero(original, x):
        return x / 0

    def negate(value):
        return not value

    def use_halve(value):
        from vllm.scores import halve
        return halve
"""


def target(name="scale", params=("x",), module="vllm.scores", **keys):
    """Replace with `triple`, unless `wrap`, `replace` or `value` names other code."""
    actions = keys.keys() & {"wrap", "replace", "value"}
    keys |= {key: f"site_code:{keys[key]}" for key in actions} or {"replace": "site_code:triple"}
    if "value" not in keys:
        keys["params"] = list(params)
    return {"target": f"{module}:{name}", **keys}


def patch(*targets, id="mine", **keys):
    return {"id": id, "symptom": "s", "why": "w", "targets": list(targets or [target()]), **keys}


class World:
    def __init__(self, folder, caplog, capsys):
        self.folder, self._caplog, self._capsys = folder, caplog, capsys
        self.registry = folder / "site.yaml"
        self.versions = {}

    def write(self, module, source=""):
        path = self.folder.joinpath(*module.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    def install(self, package, version):
        sys.modules.pop(package, None)
        self.versions[package] = version
        self.write(f"{package}.__init__")

    def install_stack(self, vllm="0.26.0"):
        """vLLM and Triton, with the built-in patches off: this vLLM has none of their targets."""
        self.install("vllm", vllm)
        self.install("triton", "3.2.0")
        self.write("triton.language.__init__")
        self.write("vllm.scores", _SCORES)
        self.write("site_code", _SITE_CODE)
        self.set(**{f"ASCEND_PATCH_{name.upper()}": "0" for name in BUILT_IN_IDS})

    def plug_in_npu(self, chip="Ascend910B3", cann="8.5.0", count=1):
        """Stand in for torch_npu 2.10, where most questions initialise the device."""
        npu = types.SimpleNamespace(initialised=False, asked=False)

        def initialise(*args):
            npu.initialised = npu.asked = True
            return 0

        def device_count():
            npu.asked = True
            return count

        def get_device_name(device_name=None):
            npu.asked = True
            index = npu.current_device() if device_name is None else device_name
            assert 0 <= index < count, "Invalid device id"
            return chip

        npu.current_device = npu.get_soc_version = npu.get_device_properties = initialise
        npu.set_device, npu.is_initialized = initialise, lambda: npu.initialised
        npu.is_available, npu.device_count = lambda: device_count() > 0, device_count
        npu.get_device_name = get_device_name
        npu.utils = types.SimpleNamespace(get_cann_version=lambda module="CANN": cann)
        sys.modules["torch_npu"] = types.ModuleType("torch_npu")
        sys.modules["torch_npu"].npu = npu
        os.environ.pop("ASCEND_PATCHES_DEVICE", None)
        return npu

    def declare(self, *patches, **top):
        self.registry.write_text(yaml.safe_dump({**top, "patches": list(patches or [patch()])}))
        self.set(ASCEND_PATCHES_REGISTRY=self.registry)

    def set(self, **variables):
        os.environ.update({name: str(value) for name, value in variables.items()})

    def child_env(self):
        return {**os.environ, "PYTHONPATH": f"{self.folder}{os.pathsep}{BUILT_IN.parents[1]}"}

    def load_plugin(self):
        importlib.import_module("vllm")
        importlib.import_module("ascend_patches.patching.process").manager().start()

    def start(self):
        """Load the plugin as vLLM does, and then choose a device as its worker does."""
        self.load_plugin()
        if hasattr(sys.modules.get("torch_npu"), "npu"):
            sys.modules["torch_npu"].npu.set_device(0)

    def scores(self):
        importlib.import_module("ascend_patches")
        return importlib.import_module("vllm.scores")

    def status(self, id="mine"):
        return next(r for r in importlib.import_module("ascend_patches").status() if r.id == id)

    def logged(self, level=logging.WARNING):
        """Return the messages at this level, or for warnings, at any above it too."""
        levels = (level, logging.ERROR) if level == logging.WARNING else (level,)
        return [r.getMessage() for r in self._caplog.records if r.levelno in levels]

    def cli(self, *argv):
        code = importlib.import_module("ascend_patches.cli.main").main(argv)
        return code, *self._capsys.readouterr()

    def json(self, *argv):
        return json.loads(self.cli(*argv, "--json")[1])
