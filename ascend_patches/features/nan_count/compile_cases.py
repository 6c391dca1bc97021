from itertools import product

from ascend_patches.device.shapes import FLOATS, VOCABULARIES, CompileCases, Shape, ints
from ascend_patches.features.nan_count import kernels


def cases() -> CompileCases:
    for vocab, dtype in product(VOCABULARIES, FLOATS):
        yield f"{vocab}-{dtype}", kernels.apply, (Shape(dtype, 1024, vocab), ints(1024))
