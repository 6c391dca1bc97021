from ascend_patches.device.shapes import FLOATS, VOCABULARIES, CompileCases, Shape, ints, prepared
from ascend_patches.features.penalties.kernels import v1_step, v2_admission, v2_step


def cases() -> CompileCases:
    # The step is slow to compile, so these cover each dtype and slot type, and not each pair.
    steps = ([("fp32", "i32"), ("bf16", "i64")], [("fp32", "i64"), ("fp16", "i32")])
    for vocab, forms in zip(VOCABULARIES, steps, strict=True):
        tables = (ints(256, -(-vocab // 32)), ints(256, vocab), ints(256, 16 + 1184))
        state = (ints(256, 4096), ints(256), Shape("fp32", 256, 3), *tables)
        columns, tiles = v2_admission.scratch_widths(vocab)
        scratch = (Shape("i8", 64, columns), ints(64, tiles))
        admit = prepared(v2_admission.prepare, *state, *scratch)
        yield f"{vocab}", admit, (Shape("fp32", 776), 768, 8, ints(256))
        for dtype, slot_type in forms:
            step = (Shape(dtype, 1024, vocab), Shape(slot_type, 1024), ints(1024), ints(1024))
            yield f"{vocab}-{dtype}-{slot_type}", prepared(v2_step.prepare, *state), (*step, 256)
    for dtype in FLOATS:
        lists, strengths = (ints(2, 1 << 18), ints(1024 * 6), 1000), (Shape("fp32", 256),) * 3
        yield dtype, v1_step.apply, (Shape(dtype, 1024, 151_936), *lists, strengths)
