"""Takes a kernel launch through Ascend's real compiler, with no chip and no CANN."""

import functools
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction

from tests.support.compiler.shapes import Shape

_OLDER = Path(sys.prefix, "compilers")  # tox.ini installs them there
# Each release's package, and the flag that prints its last IR. CANN 8.5 has 1.0.0.
COMPILERS = {
    "1.0.0": (_OLDER / "1.0.0/ascendnpuir", "--bishengir-print-ir-after=hivm-inject-sync"),
    "1.1.0": (_OLDER / "1.1.0/ascendnpuir", "--mlir-print-ir-before=convert-hivm-to-std"),
    "1.2.0": (Path(ascendnpuir.__file__).parent, "--mlir-print-ir-before=convert-hivm-to-std"),
}
NEWEST = max(COMPILERS)
FLAGS = [
    "--enable-auto-multi-buffer=True",
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
]


class RejectedError(Exception):
    pass


@dataclass(eq=False)
class Launch:
    kernel: JITFunction
    arguments: tuple


@functools.cache
def _front_end(launch, chip):
    """Return Triton's IR, and the linalg that the MLIR compiler takes."""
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
    ttir = stages["ttir"](module, metadata)
    try:
        return str(ttir), stages["ttadapter"](ttir, metadata)
    except subprocess.CalledProcessError as error:
        raise RejectedError(error.stderr.decode()[:3000]) from None


def compile_launch(launch, chip="Ascend910B3", release=NEWEST):
    """Return the IR at each stage, or raise `RejectedError`."""
    ttir, linalg = _front_end(launch, chip)
    package, printing = COMPILERS[release]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        command = [package / "bin/bishengir-compile", "kernel.mlir", f"--target={chip}", *FLAGS]
        command += [printing, "-o", "kernel"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    log = done.stdout + done.stderr
    # CANN's hivmc emits the binary. Getting as far as missing it is the pass.
    if "Cannot find hivmc" not in log or " overflow, " in log:
        raise RejectedError("\n".join(line[:300] for line in log.splitlines() if "rror" in line))
    return SimpleNamespace(ttir=ttir, linalg=linalg, hivm=log[log.rindex("IR Dump") :])


def _type_of(value):
    return f"*{value.dtype}" if isinstance(value, Shape) else "i32"
