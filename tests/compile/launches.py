"""Every launch that the operations make on Ascend: each kernel, dtype and tile size."""

from itertools import product

from ascend_patches import runtime
from ascend_patches.kernels import (
    host_penalties,
    mrope,
    nan_count,
    slot_admission,
    slot_bad_words,
    slot_penalties,
)
from ascend_patches.profiles import PROFILES
from tests.compile.sampling_launches import sampling_plans
from tests.compile.toolchain import Tensor, launches_of

FLOATS = ("fp32", "fp16", "bf16")
# The second is no multiple of 16 or 32, which Triton compiles apart.
VOCABULARIES = (151_936, 50_257)
ROTARY_LAYOUTS = {
    "contiguous": (28, 4, 128, [16, 24, 24], False, True),
    "interleaved": (64, 8, 128, [24, 20, 20], True, True),
    "partial": (16, 2, 256, [11, 11, 10], True, True),
    "narrow_head": (12, 2, 80, [8, 16, 16], False, True),
    "gptj": (32, 2, 128, [8, 12, 12], False, False),
    "gptj_whole": (40, 8, 128, [16, 24, 24], False, False),
}


def ints(*shape):
    return Tensor("i32", *shape)


def prepared(module, *state):
    return lambda *step: module.prepare(*state)(*step)


def plans():
    yield from sampling_plans()
    for vocab in VOCABULARIES:
        tables = (ints(256, -(-vocab // 32)), ints(256, vocab), ints(256, 16 + 1184))
        history = (ints(256, 4096), ints(256))
        new = (Tensor("i64", 8), *history, ints(256))
        yield f"{vocab}", slot_admission.admit, (*new, *tables)
        for dtype in FLOATS:
            logits = Tensor(dtype, 1024, vocab)
            yield f"{vocab}-{dtype}", nan_count.apply, (logits, ints(1024))
            for slot_type in ("i32", "i64"):
                step = (logits, Tensor(slot_type, 1024), ints(1024), ints(1024))
                name = f"{vocab}-{dtype}-{slot_type}"
                state = (*history, Tensor("fp32", 256, 3), *tables)
                yield name, prepared(slot_penalties, *state), (*step, 256)
                if vocab == VOCABULARIES[0]:
                    yield name, prepared(slot_bad_words, *history, ints(256, 2052)), step
    for dtype in FLOATS:
        lists = (ints(64, 2, 2048), ints(1024 * 6), 1000)
        strengths = (Tensor("fp32", 256),) * 3
        yield dtype, host_penalties.apply, (Tensor(dtype, 1024, 151_936), *lists, strengths)
    for dtype, (name, layout) in product(FLOATS, ROTARY_LAYOUTS.items()):
        q_heads, k_heads, head, sections, *style = layout
        q, k = Tensor(dtype, 99, q_heads * head), Tensor(dtype, 99, k_heads * head)
        tensors = (Tensor("i64", 3, 99), Tensor(dtype, 4096, 2 * sum(sections)), q, q, k, k)
        yield f"{name}-{dtype}", mrope.apply, (*tensors, head, sections, *style)


def every_launch():
    runtime.configure(PROFILES["910b"])
    return {
        f"{launch.kernel.__name__}-{name}": launch
        for name, plan, arguments in plans()
        for launch in launches_of(plan, *arguments)
    }
