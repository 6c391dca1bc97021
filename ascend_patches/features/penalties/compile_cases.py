from itertools import product

from ascend_patches.device.shapes import FLOATS, VOCABULARIES, CompileCases, Shape, ints, prepared
from ascend_patches.features.penalties.kernels import v1_step, v2_admission, v2_step


def cases() -> CompileCases:
    for vocab in VOCABULARIES:
        tables = (ints(256, -(-vocab // 32)), ints(256, vocab), ints(256, 16 + 1184))
        history = (ints(256, 4096), ints(256))
        yield f"{vocab}", v2_admission.admit, (Shape("i64", 8), *history, ints(256), *tables)
        launch = prepared(v2_step.prepare, *history, Shape("fp32", 256, 3), *tables)
        for dtype, slot_type in product(FLOATS, ("i32", "i64")):
            step = (Shape(dtype, 1024, vocab), Shape(slot_type, 1024), ints(1024), ints(1024))
            yield f"{vocab}-{dtype}-{slot_type}", launch, (*step, 256)
    for dtype in FLOATS:
        lists, strengths = (ints(64, 2, 2048), ints(1024 * 6), 1000), (Shape("fp32", 256),) * 3
        yield dtype, v1_step.apply, (Shape(dtype, 1024, 151_936), *lists, strengths)
