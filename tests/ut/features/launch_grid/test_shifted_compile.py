"""The copy of a kernel that runs one part of an oversized grid compiles as the kernel does."""

import triton
import triton.language as tl

from ascend_patches.features.launch_grid.shifted import shifted
from tests.support.compiler.shapes import Shape
from tests.support.compiler.toolchain import Launch, compile_launch


@triton.jit(do_not_specialize=["vocab"])
def _noisy_block_argmax(best, logits, seeds, vocab, BLOCK: tl.constexpr):
    row, block = tl.program_id(0), tl.program_id(1)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * vocab + columns, mask=columns < vocab, other=-float("inf"))
    values -= tl.log(-tl.log(tl.rand(tl.load(seeds + row), columns)))
    tl.store(best + row * tl.num_programs(1) + block, tl.argmax(values, axis=0))


def test_the_copy_compiles_once_for_every_part():
    tensors = (Shape("i32", 1), Shape("fp32", 1), Shape("i64", 1))
    copy = shifted(_noisy_block_argmax)
    first, second = (
        compile_launch(Launch(copy, (*tensors, 151_936, 1024, row, 0, 0, rows, 149, 1))).linalg
        for row, rows in ((0, 512), (439, 441))
    )
    assert first == second
