"""The chip's native operators that sampling and mRoPE call, in torch, from their manuals."""

import torch


def npu_top_k_top_p(logits, p=None, k=None):
    if p is None and k is None:
        raise RuntimeError("npu_top_k_top_p needs p or k")
    values, order = logits.sort(dim=-1, stable=True)
    if k is not None:
        kth = values.gather(1, values.shape[1] - k.long()[:, None])
        values = values.masked_fill(values < kth, -torch.inf)
    if p is not None:
        tail = values.softmax(-1).cumsum(-1) <= 1 - p[:, None]
        tail[:, -1] = False
        values = values.masked_fill(tail, -torch.inf)
    return torch.empty_like(logits).scatter_(1, order, values)


def _rotate(heads, cos, sin, rotary_mode):
    """Turn pairs of channels; `cos` and `sin` have one entry a pair."""
    if rotary_mode == "half":
        x, y = heads.float().chunk(2, dim=-1)
        return torch.cat((x * cos - y * sin, y * cos + x * sin), dim=-1).to(heads.dtype)
    x, y = heads.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((x * cos - y * sin, y * cos + x * sin), dim=-1).flatten(-2).to(heads.dtype)


def npu_mrope(
    positions, query, key, cos_sin_cache, head_size, *, mrope_section=None, rotary_mode="half"
):
    width = cos_sin_cache.shape[-1]
    table = cos_sin_cache[positions]
    if positions.ndim == 2:
        if sum(mrope_section) != width // 2:
            raise RuntimeError("mrope_section must add up to half the rotary width")
        axis = torch.arange(len(mrope_section)).repeat_interleave(torch.tensor(mrope_section))
        table = table.gather(0, axis.repeat(2).expand(1, *table.shape[1:]))[0]
    cos, sin = table[:, None].float().chunk(2, dim=-1)

    def rotated(states):
        heads = states.unflatten(-1, (-1, head_size))
        turned = _rotate(heads[..., :width], cos, sin, rotary_mode)
        return torch.cat((turned, heads[..., width:]), dim=-1).flatten(-2)

    return rotated(query), rotated(key)


def npu_apply_rotary_pos_emb(query, key, cos, sin, layout="BSH", rotary_mode="half"):
    """In place, as on the chip."""
    if query.shape[-1] not in (64, 128):
        raise RuntimeError("npu_apply_rotary_pos_emb takes heads of 64 or 128 channels")
    pairs = slice(cos.shape[-1] // 2) if rotary_mode == "half" else slice(None, None, 2)
    for heads in (query, key):
        heads.copy_(_rotate(heads, cos[..., pairs].float(), sin[..., pairs].float(), rotary_mode))
    return query, key
