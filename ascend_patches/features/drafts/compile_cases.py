from itertools import product
from types import SimpleNamespace

from ascend_patches.device.shapes import FLOATS, VOCABULARIES, CompileCases, Shape
from ascend_patches.features.drafts import kernels


def _scores(dtype: str, shape: tuple[int, ...], blocks: int) -> SimpleNamespace:
    summary = Shape("fp32", 1024, blocks)
    return SimpleNamespace(
        logits=Shape(dtype, *shape),
        maxima=summary,
        sums=summary,
        argmax=Shape("i64", 1024, blocks),
    )


def cases() -> CompileCases:
    drafts = [Shape(dtype, 1024) for dtype in ("i32", "i64", "i32", "i32", "fp32", "i64")]
    out = SimpleNamespace(
        tokens=Shape("i64", 256, 4),
        accepted=Shape("i32", 256),
        target_lse=Shape("fp32", 256),
        draft_lse=Shape("fp32", 256),
    )
    for dtype, vocab in product(FLOATS, VOCABULARIES):
        blocks = -(-vocab // 8192)
        target = _scores(dtype, (1024, vocab), blocks)
        for name, draft in (("fixed", None), ("drawn", _scores("fp32", (256, 3, vocab), blocks))):
            yield f"{vocab}-{dtype}-{name}", kernels.apply, (drafts, target, draft, out)
