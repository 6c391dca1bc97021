"""Where CANN runs a torch operator: on the AI core, or on the AI CPU, which is many times slower.

Each rule names the file that it was read from. A path that starts with `math`, `conversion` or
`random` is in hicann/ops-math at c419332, and any other in hicann/ops-nn at e5c3fa9. The dtype that
an operator works in comes from the `aclnn_*.cpp` beside that file, and from Ascend/op-plugin at
517f2e7, which maps torch's operators to these. No rule has been confirmed on a chip.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch

AI_CORE, AI_CPU, NO_RULE = "AI core", "AI CPU", "no known rule"
CHIPS = ("910b", "310p")

_DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "bool": torch.bool,
}
_FLOATS = "f32 f16 bf16"  # the 310P has no bf16 anywhere
_NUMBERS = f"{_FLOATS} i8 u8 i32 i64"
_ALL = " ".join(_DTYPES)


class Use(NamedTuple):
    """One call of an operator. `result` is its first result."""

    chip: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: torch.Tensor


def _of_result(use: Use) -> torch.dtype:
    return use.result.dtype


def _of_input(use: Use) -> torch.dtype:
    return use.args[0].dtype


@dataclass(frozen=True)
class Rule:
    """The dtypes and shapes for which an operator stays on the AI core."""

    source: str
    on_both: str
    on_910b: str = ""
    _: KW_ONLY
    works_in: Callable[[Use], torch.dtype] = _of_result
    # The arguments that are first cast to that dtype.
    operands: slice | None = None
    fits: Callable[[Use], bool] = lambda use: True

    def takes(self, chip: str, dtype: torch.dtype) -> bool:
        names = f"{self.on_both} {self.on_910b}" if chip == "910b" else self.on_both
        has_dtype = chip == "910b" or dtype != torch.bfloat16
        return has_dtype and dtype in map(_DTYPES.get, names.split())


def _cast_to(on_both: str, on_910b: str) -> Rule:
    return Rule("math/cast/op_api/cast.cpp", on_both, on_910b)


_CASTS_FROM = {
    torch.bool: _cast_to("f16 f32 i8 u8 i32 i64", "bf16"),
    torch.int8: _cast_to("f16 f32 i32 bool", "bf16 u8 i16 i64"),
    torch.uint8: _cast_to("f16 f32 i32 i64", "bf16 i8 i16"),
    torch.int16: _cast_to("f32", "f16 i8 u8 i32 i64"),
    torch.int32: _cast_to("f16 f32 i8 u8 i64 bool", "bf16 i16"),
    torch.int64: _cast_to("f16 u8 i32 bool", "f32 bf16 i8 i16"),
    torch.float16: _cast_to("f32 i8 u8 i32 bool", "bf16 i16 i64"),
    torch.float32: _cast_to("f16 i8 i16 i32 bool", "bf16 u8 i64"),
    torch.bfloat16: _cast_to("", "f16 f32 i8 u8 i32 i64 bool"),
}


def _with_wide_scalar(use: Use) -> torch.dtype:
    """A Python number counts as int64 or float64, where torch would keep the tensor's dtype."""
    tensor, other = use.args[:2]
    if torch.is_tensor(other) or isinstance(other, bool):
        return torch.result_type(tensor, other)
    wide = torch.float64 if isinstance(other, float) else torch.int64
    return torch.promote_types(tensor.dtype, wide)


def _equal_in(use: Use) -> torch.dtype:
    tensor, other = use.args[:2]
    is_mixed = isinstance(other, float) and not tensor.is_floating_point()
    return torch.float64 if is_mixed else torch.result_type(tensor, other)


def _less_in(use: Use) -> torch.dtype:
    is_float = isinstance(use.args[1], float)
    return torch.result_type(*use.args[:2]) if is_float else _with_wide_scalar(use)


def _greater_in(use: Use) -> torch.dtype:
    """A Python float stays float64 unless rounding leaves it as it is, which no infinity passes."""
    tensor, other = use.args[:2]
    if isinstance(other, float) and tensor.is_floating_point():
        rounded = torch.tensor(other, dtype=tensor.dtype).item()
        if abs(rounded - other) <= torch.finfo(torch.float32).eps:
            return tensor.dtype
    return _with_wide_scalar(use)


def _summed_in(use: Use) -> torch.dtype:
    counts = (use.args[0].dtype, use.result.dtype) == (torch.bool, torch.int64)
    return torch.float32 if counts else use.result.dtype


def _float_for_bool(use: Use) -> torch.dtype:
    return torch.float32 if use.args[0].dtype == torch.bool else use.args[0].dtype


def _divided_in(use: Use) -> torch.dtype:
    floors = use.kwargs.get("rounding_mode") == "floor"
    return _with_wide_scalar(use) if floors else torch.promote_types(_of_result(use), torch.float16)


def _gather_fits(use: Use) -> bool:
    data, axis, index = use.args[:3]
    data, index = data.transpose(axis, -1), index.transpose(axis, -1)
    same_rows = data.shape[:-1] == index.shape[:-1]
    if use.chip == "910b" and same_rows and (data.is_floating_point() or data.dtype == torch.int32):
        return True  # index/gather_elements_v2/op_host/op_api/aclnn_gather.cpp
    if data.nbytes <= 3000 * 1024 or index.numel() <= 2000:
        return True
    # Else whole rows must fit a core's buffer, as many as fill its blocks of 32 bytes.
    block = 32 // min(data.itemsize, index.itemsize)
    rows = block // math.gcd(block, index.shape[-1]) if same_rows else 1
    row = data.shape[-1] * data.itemsize + index.shape[-1] * (data.itemsize + index.itemsize)
    buffer = (190 if use.chip == "910b" else 254) * 1024
    return (same_rows or index.shape[-1] >= block) and rows * row < buffer


def _scatter_fits(use: Use) -> bool:
    data, axis, index = use.args[:3]
    if use.chip == "910b":
        # The newest CANN takes any width, and has kept this bound in code that it no longer calls.
        return data.shape[axis] <= 800_000 and data.shape[1:-1] == index.shape[1:-1]
    return data.ndim == 2 and axis in (1, -1) and data.shape[1] < 48_000 and len(index) >= 3


def _indices_fit(indices: list[torch.Tensor | None]) -> bool:
    """Of one shape, and on neighbouring axes."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    shapes = {index.shape for index in indices if index is not None}
    return len(shapes) == 1 and axes[-1] - axes[0] == len(axes) - 1


def _index_fits(use: Use) -> bool:
    data, indices = use.args[:2]
    picks_cells = sum(index is not None for index in indices) == data.ndim
    too_many = use.chip == "310p" and picks_cells and use.result.numel() > 500_000
    return _indices_fit(indices) and not too_many


def _index_put_fits(use: Use) -> bool:
    data, indices = use.args[:2]
    count = max(index.numel() for index in indices if index is not None)
    is_small = count <= 100 and math.prod(data.shape[len(indices) :]) <= 70
    is_small = is_small and data.numel() <= 5_400_000
    return _indices_fit(indices) and (is_small or data.dtype not in (torch.int64, torch.uint8))


def _math(name: str, on_both: str, on_910b: str = "", file: str = "", **how: Any) -> Rule:
    """An operator of ops-math that casts all its tensors to one dtype."""
    source = f"math/{name}/op_api/{file or name}.cpp"
    return Rule(source, on_both, on_910b, **{"operands": slice(None), **how})


_COPY = Rule("conversion/view_copy/op_api/aclnn_copy.cpp", _ALL, operands=slice(None))
_BITS = "bool i16 i32"
_RULES = {
    "copy clone _to_copy": _COPY,
    "fill full full_like new_full new_ones scalar_tensor": Rule(
        "conversion/fill/op_api/fill.cpp", f"{_FLOATS} i8 i32 i64 bool"
    ),
    "zero zeros zeros_like new_zeros": _math("zero_op", f"{_NUMBERS} bool", operands=None),
    "ones ones_like": _math("ones_like", f"{_FLOATS} i8 u8 i32", "bool", operands=None),
    "arange": _math("range", f"{_FLOATS} i32 i64", file="arange"),
    "cat": Rule("conversion/concat_d/op_api/aclnn_cat.cpp", _ALL, operands=slice(1)),
    "stack": Rule("conversion/pack/op_api/pack.cpp", _ALL, operands=slice(1)),
    "repeat": _math("tile", _ALL),
    "repeat_interleave": Rule("index/repeat_interleave/op_api/repeat_interleave.cpp", _ALL),
    "constant_pad_nd": Rule("conversion/pad_v3/op_api/padv3.cpp", f"{_FLOATS} i32", "i8 bool"),
    "roll": Rule("conversion/roll/op_api/roll.cpp", f"{_NUMBERS} bool", "i16"),
    "flip": Rule("index/reverse_v2/op_api/reverse_v2.cpp", "f32 f16 i16 i32 i64"),
    "add": _math("add", f"{_NUMBERS} bool"),
    "sub rsub": _math("sub", f"{_NUMBERS} bool"),
    "mul": _math("mul", f"{_NUMBERS} bool"),
    "div": _math("real_div", _FLOATS, "i32 i64", file="realdiv", works_in=_divided_in),
    "floor_divide": _math(
        "floor_div", f"{_FLOATS} i8 u8 i32", "i64", "floordiv", works_in=_with_wide_scalar
    ),
    "remainder": _math("floor_mod", f"{_FLOATS} i32 i64"),
    "addcmul": _math("addcmul", f"{_FLOATS} i32"),
    "neg": _math("neg", f"{_FLOATS} i8 i32", "i64"),
    "abs": _math("abs", f"{_FLOATS} i32", "i64"),
    "maximum": _math("maximum", f"{_FLOATS} i8 i32 i64"),
    "minimum": _math("minimum", f"{_FLOATS} i8 i32 i64"),
    "clamp clamp_min clamp_max": Rule(
        "conversion/clip_by_value_v2/op_api/clip_by_value.cpp",
        f"{_FLOATS} i32 i64",
        operands=slice(None),
    ),
    **{name: _math(name, _FLOATS) for name in ("exp", "log", "log1p", "reciprocal", "sqrt")},
    "sign": _math("sign", f"{_FLOATS} i32"),
    "floor": _math("floor", _FLOATS),
    "nan_to_num": _math("nan_to_num", "", _FLOATS),  # its README does not list the 310P
    "eq": _math("equal", f"{_NUMBERS} bool", works_in=_equal_in),
    "ne": _math("not_equal", f"{_NUMBERS} bool", works_in=_equal_in),
    "lt": _math("less", f"{_NUMBERS} bool", works_in=_less_in),
    "le": _math("less_equal", _NUMBERS, works_in=_less_in),
    "gt": _math("greater", _NUMBERS, works_in=_greater_in),
    "ge": _math("greater_equal", _NUMBERS, works_in=_greater_in),
    "isneginf": _math("is_neg_inf", "", _FLOATS, "isneginf", works_in=_of_input),
    **{name: _math(name, "bool") for name in ("logical_and", "logical_or", "logical_not")},
    "bitwise_and": _math("bitwise_and", _BITS, "i64", "bitwiseand", works_in=_with_wide_scalar),
    "bitwise_or": _math("bitwise_or", _BITS, "i64"),
    "bitwise_xor": _math("bitwise_xor", "i16 i32", "i64"),
    "bitwise_not": _math("invert", "bool i16"),
    "bitwise_left_shift lshift ilshift": _math("left_shift", ""),
    "bitwise_right_shift rshift irshift": _math("right_shift", ""),
    "where": _math("select", f"{_NUMBERS} bool", operands=slice(1, None)),
    "masked_fill": Rule("conversion/masked_fill/op_api/masked_fill.cpp", f"{_FLOATS} i8 i32 bool"),
    "sum": _math("reduce_sum", f"{_FLOATS} i64", "i32", "reduce_sum_op", works_in=_summed_in),
    "amax": _math("reduce_max", f"{_FLOATS} u8 i32", "i8 i64", works_in=_float_for_bool),
    "amin": _math("reduce_min", f"{_FLOATS} u8 i32", "i8 i64", works_in=_float_for_bool),
    "max.dim": _math("arg_max_with_value", f"{_FLOATS} bool", "i64", "aclnn_max_dim"),
    "argmax": _math("arg_max_v2", _FLOATS, "i32 i64", "argmax_v2", works_in=_of_input),
    "any": _math("reduce_any", "bool"),
    "all": _math("reduce_all", "bool"),
    "logsumexp": _math("reduce_log_sum_exp", _FLOATS, file="aclnn_logsumexp"),
    "cumsum": _math("cumsum", f"{_FLOATS} i32"),
    "cumprod": _math("cumprod", ""),
    "cummax": _math("cummax", ""),
    "searchsorted": _math("search_sorted", "", file="searchsorted"),
    "topk": _math("topk", _FLOATS),
    "sort": _math("sort", _FLOATS),
    "_softmax": Rule("activation/softmax_v2/op_api/softmax_v2_op.cpp", _FLOATS),
    "_log_softmax": Rule("activation/log_softmax_v2/op_api/log_softmax_v2.cpp", _FLOATS),
    "mm addmm": Rule("matmul/common/op_host/op_api/matmul.cpp", _FLOATS),
    "bmm": Rule("matmul/common/op_host/op_api/batch_matmul.cpp", _FLOATS),
    "index_select": Rule("index/gather_v2/op_api/gather_v2.cpp", _ALL),
    "gather": Rule(
        "index/gather_elements/op_api/gather_elements.cpp", f"{_NUMBERS} i16", fits=_gather_fits
    ),
    "index": Rule("index/index/op_api/aclnn_index.cpp", f"{_NUMBERS} bool", fits=_index_fits),
    "scatter scatter_add": Rule(
        "index/scatter_elements_v2/op_api/scatter_elements.cpp",
        f"{_FLOATS} i8 u8 i32",
        fits=_scatter_fits,
    ),
    # The 310P keeps a few small forms, but CANN does not list the operator for it.
    "index_put _index_put_impl": Rule(
        "index/index_put_v2/op_api/aclnn_index_put_impl.cpp",
        "",
        f"{_NUMBERS} bool",
        fits=_index_put_fits,
    ),
    # By the source. CANN's manual lists neither for the 310P, and vllm-ascend distrusts the first.
    "index_copy": Rule("index/scatter_update/op_api/scatter_update.cpp", f"{_FLOATS} i32", "i64"),
    "index_add": Rule(
        "index/inplace_scatter_add/op_host/op_api/aclnn_index_add.cpp", _FLOATS, "i16 i32"
    ),
    # The 910B has a unit of its own for random numbers.
    "uniform rand rand_like exponential": Rule(
        "random/dsa_random_uniform/op_host/op_api/aclnn_uniform.cpp", "", _FLOATS
    ),
    "multinomial": Rule(
        "random/stateless_sample_multinomial/op_api/aclnn_multinomial.cpp",
        "",
        _FLOATS,
        works_in=_of_input,
        fits=lambda use: use.args[0].numel() > 5000,
    ),
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
RULES |= {"max.default": RULES["amax"], "min.default": RULES["amin"]}


def route(name: str, overload: str, use: Use) -> str:
    """`AI_CORE`, `AI_CPU` or `NO_RULE`, for the operator `aten.{name}.{overload}`."""
    name = name.removeprefix("__").rstrip("_")
    rule = RULES.get(f"{name}.{overload}") or RULES.get(name)
    if rule is None:
        return NO_RULE
    dtype = rule.works_in(use)
    operands = use.args[rule.operands] if rule.operands else ()
    tensors = [t for x in operands for t in (x if isinstance(x, list) else [x])]
    casts = {(t.dtype, dtype) for t in tensors if torch.is_tensor(t) and t.ndim}
    if rule.works_in is not _of_input and use.result.dtype != torch.bool:
        casts.add((dtype, use.result.dtype))
    stays = (
        rule.takes(use.chip, dtype)
        and all(_cast_stays(use.chip, *cast) for cast in casts)
        and rule.fits(use)
        and _write_stays(use.result)
    )
    return AI_CORE if stays else AI_CPU


def _cast_stays(chip: str, source: torch.dtype, target: torch.dtype) -> bool:
    return source == target or (source in _CASTS_FROM and _CASTS_FROM[source].takes(chip, target))


def _write_stays(result: torch.Tensor) -> bool:
    """A result that is a view with gaps is written by conversion/view_copy/op_api/view_copy.cpp."""
    runs, span = [1], 1
    for stride, size in sorted(zip(result.stride(), result.shape, strict=True)):
        if size > 1:
            runs += [1] * (stride != span)
            runs[-1] *= size
            span = stride * size
    return len(runs) <= 2 or (len(runs) <= 4 and runs[0] >= 32)
