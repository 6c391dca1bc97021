"""Takes a kernel launch through Ascend's real compiler, with no chip and no CANN."""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction

from ascend_patches.device.shapes import Shape

BISHENGIR = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
FLAGS = [
    "--enable-auto-multi-buffer=True",
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
]


class RejectedError(Exception):
    pass


@dataclass
class Launch:
    kernel: JITFunction
    arguments: tuple


def launches_of(plan, *arguments):
    """Run a launch plan as far as Triton's door."""
    launches = []

    def record(kernel, *values, grid, warmup):
        launches.append(Launch(kernel, values))

    with (
        mock.patch.object(JITFunction, "run", record),
        mock.patch("ascend_patches.device.launch._cores_of", return_value=40),
    ):
        plan(*arguments)
    return launches


def to_linalg(launch, chip="Ascend910B3"):
    target = GPUTarget("npu", chip, 0)
    backend = make_backend(target)
    options = backend.parse_options({})
    bound = list(zip(launch.kernel.params, launch.arguments, strict=True))
    attributes = backend.get_attrs_descriptor(launch.kernel.params, launch.arguments)
    ones = attributes.get_constants()
    signature = {p.name: _type_of(value) for p, value in bound if not p.is_constexpr}
    constants = {p.name: value for p, value in bound if p.is_constexpr or p.num in ones}
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(launch.kernel, signature, constants, attributes)
    module = source.make_ir(
        options, backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    stages, metadata = {}, {"hash": "0", "target": target, **options.__dict__}
    backend.add_stages(stages, options)
    try:
        return stages["ttadapter"](stages["ttir"](module, metadata), metadata)
    except subprocess.CalledProcessError as error:
        raise RejectedError(error.stderr.decode()[:3000]) from None


def compile_launch(launch, chip="Ascend910B3"):
    """Return the IR at both ends of the MLIR pipeline, or raise `RejectedError`."""
    linalg = to_linalg(launch, chip)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        command = [BISHENGIR, "kernel.mlir", f"--target={chip}", *FLAGS, "-o", "kernel"]
        command.append("--mlir-print-ir-before=convert-hivm-to-std")
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    log = done.stdout + done.stderr
    # CANN's hivmc emits the binary. Getting as far as missing it is the pass.
    if "Cannot find hivmc" not in log or "overflow" in log.replace("overflow<", ""):
        raise RejectedError("\n".join(line[:300] for line in log.splitlines() if "rror" in line))
    return SimpleNamespace(linalg=linalg, hivm=log)


def _type_of(value):
    return f"*{value.dtype}" if isinstance(value, Shape) else "i32"
