from ascend_patches.device.shapes import VOCABULARIES, CompileCases, Shape, ints
from ascend_patches.features.step.columns import WIDE_BLOCK
from ascend_patches.features.step.kernels import candidates, logprobs, wide

_ROWS, _WIDTH, _TRIES = 256, 46, 15
# The last is the longest row that the kernels take.
_FORMS = (
    (VOCABULARIES[0], "bf16", "i32"),
    (VOCABULARIES[1], "fp16", "i64"),
    (1 << 19, "fp32", "i32"),
)


def _floats(*shape: int) -> Shape:
    return Shape("fp32", _ROWS, *shape)


def cases() -> CompileCases:
    table, best, longs = _floats(4), (_floats(_WIDTH), ints(_ROWS, _WIDTH)), Shape("i64", _ROWS)
    chosen, inside = ints(_ROWS, _TRIES), _floats(_TRIES, WIDE_BLOCK)
    for vocab, dtype, token in _FORMS:
        name, logits, blocks = (
            f"{vocab}-{dtype}",
            Shape(dtype, _ROWS, vocab),
            -(-vocab // WIDE_BLOCK),
        )
        weights, masses, tokens = _floats(blocks, WIDE_BLOCK), _floats(blocks), Shape(token, _ROWS)
        yield name, candidates.select, (logits, table, *best)
        yield token, candidates.pick, (*best, table, _floats(), tokens)
        yield name, wide.spread, (logits, table, weights)
        yield name, wide.draw_blocks, (weights, masses, masses, _floats(), chosen, inside)
        out = (Shape(token, _ROWS, 6), _floats(6), longs)
        yield name, logprobs.report, (logits, tokens, *best, *out, True)
    yield "fp32", wide.draw_tokens, (weights, chosen, inside, _floats(), _floats(), table, longs)
