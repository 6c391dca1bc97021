from itertools import product

from ascend_patches.device.shapes import FLOATS, CompileCases, Shape, ints, prepared
from ascend_patches.features.bad_words import kernels


def cases() -> CompileCases:
    launch = prepared(kernels.prepare, ints(256, 4096), ints(256), ints(256, 2052), 151_936)
    for dtype, slot_type in product(FLOATS, ("i32", "i64")):
        step = (Shape(dtype, 1024, 151_936), Shape(slot_type, 1024), ints(1024), ints(1024))
        yield f"{dtype}-{slot_type}", launch, step
