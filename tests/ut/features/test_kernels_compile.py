import functools
from collections import defaultdict
from itertools import product

import pytest
import triton
import triton.language as tl

from tests.support.compiler.hazards import HAZARDS, hazards_in
from tests.support.compiler.lanes import lane_loops
from tests.support.compiler.launches import every_launch, feature_modules
from tests.support.compiler.shapes import Shape
from tests.support.compiler.toolchain import (
    COMPILERS,
    NEWEST,
    Launch,
    RejectedError,
    compile_launch,
)

LAUNCHES = every_launch()
ONE_OF_EACH = {launch.kernel.__name__: name for name, launch in LAUNCHES.items()}


@functools.cache
def compiled(name, release):
    return compile_launch(LAUNCHES[name], release=release)


def test_no_kernel_is_left_out():
    found = {
        name
        for module in feature_modules("*/kernels.py", "*/kernels/*.py")
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction)
        and "program_id" in value.src
        and not name.startswith("_")
    }
    assert found == set(ONE_OF_EACH), "a kernel needs a case or a trial that launches it"


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        (("logits", "target", "q"), {"fp32", "fp16", "bf16"}),
        (("VOCAB",), {151_936, 50_257}),
    ],
)
def test_each_kernel_is_compiled_for_every_dtype_and_both_vocabularies(arguments, wanted):
    forms = defaultdict(set)
    for launch in LAUNCHES.values():
        for name, value in zip(launch.kernel.arg_names, launch.arguments, strict=True):
            if name in arguments:
                forms[launch.kernel.__name__].add(getattr(value, "dtype", value))
    assert forms
    assert {kernel: wanted - found for kernel, found in forms.items() if wanted - found} == {}


@pytest.mark.parametrize("kernel", ["penalise_slots", "ban_words"])
def test_slots_are_compiled_in_both_widths(kernel):
    its = [launch for launch in LAUNCHES.values() if launch.kernel.__name__ == kernel]
    assert {launch.arguments[2].dtype for launch in its} == {"i32", "i64"}


@pytest.mark.parametrize("release", COMPILERS)
@pytest.mark.parametrize("name", LAUNCHES)
def test_compiles_for_the_910b_fits_its_buffer_and_holds_no_known_hazard(name, release):
    assert LAUNCHES[name].kernel.__name__ in compiled(name, release).hivm
    assert hazards_in(compiled(name, release)) == []


@pytest.mark.parametrize("name", ONE_OF_EACH.values())
def test_compiles_for_the_910c(name):
    result = compile_launch(LAUNCHES[name], "Ascend910_9391")
    assert LAUNCHES[name].kernel.__name__ in result.hivm


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_kernel_goes_lane_by_lane_only_to_gather_or_scatter_a_small_block(name):
    for loop in lane_loops(compiled(name, NEWEST).hivm):
        if loop.touches_memory:
            assert loop.lanes <= 128, loop
        elif loop.depth > 1:
            assert loop.lanes <= 8, loop


@triton.jit
def _weighted_sum(x, y, out, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    tl.store(out + lanes, tl.load(x + lanes) * 2 + tl.load(y + lanes))


@triton.jit
def _chained_or(x):
    value = tl.load(x)
    if value == 1 or value == 2 or value == 3:
        tl.store(x, 0)


@triton.jit
def _wide_gather(x, indices, out):
    lanes = tl.arange(0, 2048)
    tl.store(out + lanes, tl.load(x + tl.load(indices + lanes)))


def test_a_tile_that_overflows_the_buffer_is_caught():
    tensors = (Shape("fp32", 1),) * 3
    compile_launch(Launch(_weighted_sum, (*tensors, 4096)))
    with pytest.raises(RejectedError, match=r"(?i)ub overflow"):
        compile_launch(Launch(_weighted_sum, (*tensors, 65_536)))


def test_syntax_that_only_a_gpu_takes_is_caught():
    with pytest.raises(triton.CompilationError, match="chained boolean"):
        compile_launch(Launch(_chained_or, (Shape("i32", 1),)))


def test_a_wide_scalar_loop_is_caught():
    launch = Launch(_wide_gather, (Shape("fp32", 1), Shape("i32", 1), Shape("fp32", 1)))
    assert max(loop.lanes for loop in lane_loops(compile_launch(launch).hivm)) == 2048


@triton.jit
def _hazardous(x, out, KIND: tl.constexpr):
    lanes = tl.arange(0, 64)
    values = tl.load(x + lanes)
    if KIND == "lock":
        tl.atomic_or(out + values, values)
    elif KIND == "atomic_result":
        tl.store(x + lanes, tl.atomic_add(out + lanes, values))
    elif KIND == "scan":
        tl.store(out + tl.cumsum(values, 0), values)
    elif KIND == "argmax":
        tl.store(out, tl.argmax(values.to(tl.float32), 0))
    elif KIND == "boolean_reduction":
        tl.store(out, tl.sum(values > 0).to(tl.int32))
    elif KIND == "narrow_reduction":
        tl.store(out + tl.arange(0, 32), tl.sum(tl.reshape(values, [32, 2]), 1))
    elif KIND == "3d_reduction":
        tl.store(out + tl.arange(0, 32), tl.reshape(tl.sum(tl.reshape(values, [2, 4, 8]), 0), [32]))


@pytest.mark.parametrize(
    ("kind", "release"), sorted({*product(HAZARDS, [NEWEST]), *product(["lock"], COMPILERS)})
)
def test_each_known_hazard_is_caught(kind, release):
    launch = Launch(_hazardous, (Shape("i32", 1), Shape("i32", 1), kind))
    assert HAZARDS[kind].effect in hazards_in(compile_launch(launch, release=release))
