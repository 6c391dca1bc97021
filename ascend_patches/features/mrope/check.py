from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ascend_patches.harness import worker
from ascend_patches.harness.checks import (
    REPEATS,
    Case,
    Check,
    Model,
    Workload,
    assert_runs,
    float_dtypes,
)

_POSITIONS = 512
# Each as `Model.rotary`. A last False puts the two of a pair side by side.
LAYOUTS: dict[str, tuple[Any, ...]] = {
    "interleaved": (128, (24, 20, 20), True, 7, 3),
    "contiguous": (128, (16, 24, 24), False, 28, 4),
    "many heads": (128, (24, 20, 20), True, 64, 8),
    "a rotary part narrower than the head": (256, (11, 11, 10), True, 16, 2),
    "a head of 80": (80, (8, 16, 16), False, 12, 2),
    "pairs side by side": (128, (8, 12, 12), False, 32, 2, False),
    "pairs side by side, over the whole head": (128, (16, 24, 24), False, 40, 8, False),
}


def layer(
    head: int,
    sections: Sequence[int],
    interleaved: bool,
    dtype: torch.dtype,
    device: torch.device,
    neox: bool = True,
) -> Any:
    from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

    shape = (head, 2 * sum(sections), _POSITIONS, 10_000.0, neox, dtype)
    rope = MRotaryEmbedding(*shape, mrope_section=list(sections), mrope_interleaved=interleaved)
    return rope.to(device)


def forward(rope: Any) -> Any:
    """The method that a worker's layer binds. A machine with no platform has no such choice."""
    return rope.forward_oot if worker.is_ascend() else rope.forward_cuda


def inputs(
    rope: Any, tokens: int, q_heads: int, k_heads: int, generator: torch.Generator | None = None
) -> list[torch.Tensor]:
    """Positions, then q and k as strided views of one tensor."""
    sizes = [heads * rope.head_size for heads in (q_heads, k_heads, k_heads)]
    qkv = torch.randn(tokens, sum(sizes), generator=generator).to(rope.cos_sin_cache)
    positions = torch.randint(_POSITIONS, (3, tokens), generator=generator)
    return [positions.to(qkv.device), *qkv.split(sizes, 1)[:2]]


def _layer_of(model: Model) -> Any:
    head, sections, interleaved, _, _, *neox = model.rotary
    return layer(head, sections, interleaved, model.dtype, model.device, *neox)


def _compare(
    model: Model, tokens: int, repeats: Sequence[int] = (1, 1), text: bool = False
) -> None:
    """Each of `repeats` has new inputs, which shows whether anything of the last was kept."""
    rope, (q_heads, k_heads) = _layer_of(model), model.rotary[3:5]
    generator = torch.Generator().manual_seed(0)

    def run(positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> list[torch.Tensor]:
        # The first token and the last are guards.
        qkv = torch.cat((q, k, k), 1)
        views = qkv[1:-1].split((q.shape[1], k.shape[1], k.shape[1]), 1)[:2]
        return [*forward(rope)(positions, *views), qkv[[0, -1]]]

    for count in repeats:
        positions, q, k = inputs(rope, tokens + 2, q_heads, k_heads, generator)
        positions = positions[0 if text else slice(None), 1:-1]
        expected = rope.forward_native(positions, q[1:-1].clone(), k[1:-1].clone())
        guards = torch.cat((q, k, k), 1)[[0, -1]]
        # The reference rounds after every product; the kernel, once.
        assert_runs([run(positions, q, k) for _ in range(count)], [*expected, guards], ulps=8)


def _cases(device: torch.device) -> Iterator[Case]:
    model = partial(Model, device, vocab=0, dtype=torch.float16, max_length=_POSITIONS)
    for name, layout in LAYOUTS.items():
        for dtype in float_dtypes() if name == "interleaved" else [torch.float16]:
            yield Case(f"{name}, {dtype}", partial(_compare, model(dtype=dtype, rotary=layout), 5))
    yield Case("text alone", partial(_compare, model(), 5, text=True))
    tokens = 41 if device.type == "cpu" else 70_000
    yield Case(f"{tokens:,} tokens", partial(_compare, model(), tokens))


def _trial(model: Model) -> None:
    _compare(model, 2 if model.device.type == "cpu" else 298, [REPEATS])


def _workload(model: Model) -> Workload:
    rope, tokens = _layer_of(model), model.requests * (4 if model.device.type == "cpu" else 32)
    step = partial(forward(rope), *inputs(rope, tokens, *model.rotary[3:5]))
    return Workload(f"{tokens:,} tokens", step)


CHECKS = {"mrope": Check(_cases, _workload, compare=_trial, when={"mrope"}, release_may_serve=True)}
