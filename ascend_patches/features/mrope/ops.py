"""Multimodal rotary embedding. It keeps nothing between calls."""

import torch

from ascend_patches.core import runtime
from ascend_patches.device import backend
from ascend_patches.errors import PatchError

OPERATION = "mrope"
_KERNELS = f"{__package__}.kernels"
_Pair = tuple[torch.Tensor, torch.Tensor]


def rotate(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    cache: torch.Tensor,
    head: int,
    sections: list[int],
    interleaved: bool,
    neox: bool,
    in_place: bool = False,
) -> _Pair:
    """`positions` is `[3, tokens]`, or `[tokens]` for text. `cache` rows are cos, then sin."""
    arguments = (positions, q, k, cache, head, sections, interleaved, neox)
    if not torch.compiler.is_compiling():
        # An eager call is spared the dispatcher's cost.
        return _rotate(*arguments, in_place)
    q_out, k_out = _opaque(*arguments)
    return (q.copy_(q_out), k.copy_(k_out)) if in_place else (q_out, k_out)


@torch.library.custom_op("ascend_patches::mrope", mutates_args=())
def _opaque(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    cache: torch.Tensor,
    head: int,
    sections: list[int],
    interleaved: bool,
    neox: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A compiled graph holds only this call, so it bakes in no back end and no batch size."""
    return _rotate(positions, q, k, cache, head, sections, interleaved, neox, False)


@_opaque.register_fake
def _outputs(positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor, *_: object) -> _Pair:
    return q.new_empty(q.shape), k.new_empty(k.shape)


def _rotate(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    cache: torch.Tensor,
    head: int,
    sections: list[int],
    interleaved: bool,
    neox: bool,
    in_place: bool,
) -> _Pair:
    # Counted here because the patch's own frame is traced away.
    runtime.count_call(OPERATION)
    tokens = positions.shape[-1]
    if positions.shape[:-1] not in ((), (3,)) or not q.shape[0] == k.shape[0] == tokens:
        raise PatchError(
            f"mRoPE got positions {tuple(positions.shape)}, q {tuple(q.shape)} and k "
            f"{tuple(k.shape)}, which do not agree. Set ASCEND_PATCH_MROPE=0 for this model."
        )
    if not (q.ndim == k.ndim == 2 and q.stride(1) == k.stride(1) == 1):
        q_rows, k_rows = (x.flatten(1).clone(memory_format=torch.contiguous_format) for x in (q, k))
        _run(positions, cache, q_rows, q_rows, k_rows, k_rows, head, sections, interleaved, neox)
        q_out, k_out = q_rows.view(q.shape), k_rows.view(k.shape)
        return (q.copy_(q_out), k.copy_(k_out)) if in_place else (q_out, k_out)
    q_out, k_out = (q, k) if in_place else _outputs(positions, q, k)
    _run(positions, cache, q, q_out, k, k_out, head, sections, interleaved, neox)
    return q_out, k_out


def _run(positions: torch.Tensor, cache: torch.Tensor, *rest: object) -> None:
    if positions.numel():
        backend.run(OPERATION, _with_triton, _with_torch, positions, cache.contiguous(), *rest)


def _with_triton(*arguments: object) -> None:
    backend.kernels(_KERNELS).apply(*arguments)


def _with_torch(
    positions: torch.Tensor,
    cache: torch.Tensor,
    q: torch.Tensor,
    q_out: torch.Tensor,
    k: torch.Tensor,
    k_out: torch.Tensor,
    head: int,
    sections: list[int],
    interleaved: bool,
    neox: bool,
) -> None:
    half = cache.shape[1] // 2
    lanes = torch.arange(half, device=q.device)
    if interleaved:
        by_height, by_width = ((lanes % 3 == n) & (lanes < 3 * sections[n]) for n in (1, 2))
    else:
        by_height, by_width = lanes >= sections[0], lanes >= half - sections[2]
    rows = positions.clamp(0, len(cache) - 1).expand(3, -1)
    time, height, width = cache[rows].unflatten(2, (2, half)).float()
    cos, sin = torch.where(by_width, width, torch.where(by_height, height, time)).split(1, 1)
    first = slice(0, half) if neox else slice(0, 2 * half, 2)
    second = slice(half, 2 * half) if neox else slice(1, 2 * half, 2)
    for source, target in ((q, q_out), (k, k_out)):
        heads = source.unflatten(1, (-1, head))
        x, y = heads[..., first].float(), heads[..., second].float()
        turned = torch.stack((x * cos - y * sin, y * cos + x * sin), 2 if neox else 3).flatten(2)
        # Whole rows, since CANN gives a write into parts of each head to the AI CPU.
        rest = heads[..., 2 * half :]
        target.copy_((torch.cat((turned, rest), 2) if rest.numel() else turned).flatten(1))
