from itertools import product

from ascend_patches.device.shapes import FLOATS, CompileCases, Shape
from ascend_patches.features.mrope import kernels

_LAYOUTS = {
    "contiguous": (28, 4, 128, [16, 24, 24], False, True),
    "interleaved": (64, 8, 128, [24, 20, 20], True, True),
    "partial": (16, 2, 256, [11, 11, 10], True, True),
    "narrow_head": (12, 2, 80, [8, 16, 16], False, True),
    "gptj": (32, 2, 128, [8, 12, 12], False, False),
    "gptj_whole": (40, 8, 128, [16, 24, 24], False, False),
}


def cases() -> CompileCases:
    for dtype, (name, layout) in product(FLOATS, _LAYOUTS.items()):
        q_heads, k_heads, head, sections, *style = layout
        q, k = Shape(dtype, 99, q_heads * head), Shape(dtype, 99, k_heads * head)
        tensors = (Shape("i64", 3, 99), Shape(dtype, 4096, 2 * sum(sections)), q, q, k, k)
        yield f"{name}-{dtype}", kernels.apply, (*tensors, head, sections, *style)
