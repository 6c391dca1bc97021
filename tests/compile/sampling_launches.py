"""The launches of the draft acceptance kernel, and of `verify`'s probe of the grid."""

from itertools import product
from types import SimpleNamespace

from ascend_patches.kernels import draft_acceptance, grid_probe
from tests.compile.toolchain import Tensor


def _scores(dtype, shape, blocks):
    summary = Tensor("fp32", 1024, blocks)
    return SimpleNamespace(
        logits=Tensor(dtype, *shape),
        maxima=summary,
        sums=summary,
        argmax=Tensor("i64", 1024, blocks),
    )


def sampling_plans():
    yield "probe", grid_probe.apply, (Tensor("i32", 440, 149),)
    drafts = [Tensor(dtype, 1024) for dtype in ("i32", "i64", "i32", "i32", "fp32", "i64")]
    out = SimpleNamespace(
        tokens=Tensor("i64", 256, 4),
        accepted=Tensor("i32", 256),
        target_lse=Tensor("fp32", 256),
        draft_lse=Tensor("fp32", 256),
    )
    for dtype, vocab in product(("fp32", "fp16", "bf16"), (151_936, 50_257)):
        blocks = -(-vocab // 8192)
        target = _scores(dtype, (1024, vocab), blocks)
        for name, draft in (("fixed", None), ("drawn", _scores("fp32", (256, 3, vocab), blocks))):
            yield f"{vocab}-{dtype}-{name}", draft_acceptance.apply, (drafts, target, draft, out)
