import pytest
import torch

from ascend_patches import PatchError
from ascend_patches.features.mrope import ops as mrope
from ascend_patches.harness.checks import assert_close
from tests.support.fixtures.ops import DEVICE, ON_GPU

pytestmark = pytest.mark.usefixtures("backend")
QWEN3 = (128, [24, 20, 20], True, True)


def by_complex_numbers(positions, heads, angles, head, sections, interleaved, neox):
    half = sum(sections)
    axes = [axis for axis, size in enumerate(sections) for _ in range(size)]
    if interleaved:
        axes = [n % 3 if n < 3 * sections[n % 3] else 0 for n in range(half)]
    turns = torch.stack([angles[positions[axis], lane] for lane, axis in enumerate(axes)], 1)
    real = torch.arange(half) * (1 if neox else 2)
    imaginary = real + (half if neox else 1)
    result = heads.float().reshape(len(heads), -1, head).clone()
    turned = torch.complex(result[..., real], result[..., imaginary]) * (1j * turns[:, None]).exp()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.view(heads.shape)


def inputs(tokens, head, sections, dtype=torch.float32, heads=(3, 1)):
    torch.manual_seed(tokens)
    angles = torch.rand(50, sum(sections), device=DEVICE) * 6
    qkv = torch.randn(tokens, (sum(heads) + 1) * head, device=DEVICE).to(dtype)
    q, k, _ = qkv.split([heads[0] * head, heads[1] * head, head], 1)
    cache = torch.cat((angles.cos(), angles.sin()), 1).to(dtype)
    return torch.randint(50, (3, tokens), device=DEVICE), q, k, cache, angles, qkv


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "layout",
    [
        QWEN3,
        (128, [16, 24, 24], False, True),
        (256, [11, 11, 10], True, True),
        (80, [8, 8, 8], False, True),
        (128, [8, 12, 12], False, False),
    ],
)
def test_rotates_strided_views_and_leaves_v_alone(layout, dtype, in_place):
    positions, q, k, cache, angles, qkv = inputs(3, *layout[:2], dtype, heads=(37, 3))
    before = qkv.clone()
    expected = [by_complex_numbers(positions, x, angles, *layout) for x in (q, k)]
    rotated = mrope.rotate(positions, q, k, cache, *layout, in_place)
    for actual, wanted in zip((q, k) if in_place else rotated, expected, strict=True):
        assert_close(actual, wanted, ulps=4)
    untouched = slice(-layout[0] if in_place else 0, None)
    assert torch.equal(qkv[:, untouched], before[:, untouched])


def test_text_positions_serve_all_three_axes_and_nothing_is_kept_between_calls():
    _, q, k, cache, angles, _ = inputs(4, *QWEN3[:2])
    for positions in torch.tensor([[0, 1, 2, 3], [9, 8, 7, 49]], device=DEVICE):
        expected = by_complex_numbers([positions] * 3, q, angles, *QWEN3)
        assert_close(mrope.rotate(positions, q, k, cache, *QWEN3)[0], expected)


@pytest.mark.large
def test_a_long_batch(backend):
    # In the interpreter, ../test_launches.py checks the launch for 70,000 instead.
    tokens = 70_000 if ON_GPU or backend == "torch" else 130
    positions, q, k, cache, angles, _ = inputs(tokens, *QWEN3[:2], heads=(1, 1))
    for actual, x in zip(mrope.rotate(positions, q, k, cache, *QWEN3), (q, k), strict=True):
        assert_close(actual, by_complex_numbers(positions, x, angles, *QWEN3))


def test_positions_that_do_not_fit_the_tokens_are_refused():
    positions, q, k, cache, *_ = inputs(4, *QWEN3[:2])
    with pytest.raises(PatchError, match="ASCEND_PATCH_MROPE=0"):
        mrope.rotate(positions[:, :3], q, k, cache, *QWEN3)


@pytest.mark.large
@pytest.mark.parametrize("in_place", [False, True])
def test_one_compiled_graph_serves_any_positions_and_any_length(in_place):
    def attend(positions, qkv, cache):
        q, k, _ = qkv.clone().split([384, 128, 128], 1)
        return torch.cat(mrope.rotate(positions, q, k, cache, *QWEN3, in_place), 1)

    torch.compiler.reset()
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(attend, backend=backend, fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        positions, _, _, cache, _, qkv = inputs(tokens, *QWEN3[:2])
        with torch.compiler.set_stance(stance):
            assert_close(compiled(positions, qkv, cache), attend(positions, qkv, cache))
