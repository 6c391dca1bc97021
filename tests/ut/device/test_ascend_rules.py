"""Each rule of the mocked chip stops a kernel that breaks it, and passes the fixed kernel."""

import pytest
import torch
import triton
import triton.language as tl
from ascend_patches_testbed.npu.philox import philox_32

from tests.support.ascend_rules import LaunchError, MemoryRuleError, launch_rules, memory_rules


@triton.jit
def _mark(out):
    tl.store(out + tl.program_id(0), 1)


@triton.jit
def _gather(table, ids, out, size, CLAMP: tl.constexpr):
    lanes = tl.arange(0, 4)
    index = tl.load(ids + lanes)
    valid = index < size
    if CLAMP:
        index = tl.where(valid, index, 0)
    tl.store(out + lanes, tl.load(table + index, mask=valid, other=0))


@triton.jit
def _unpack(packed, out, size):
    lanes = tl.arange(0, 16)
    tl.store(out + lanes, tl.load(packed + lanes // 4, mask=lanes < size), mask=lanes < size)


@triton.jit
def _touch(data, bound, ACCESS: tl.constexpr):
    lanes = tl.arange(0, 8)
    mask = lanes < tl.load(bound)
    if ACCESS == "load":
        tl.load(data + lanes, mask=mask)
    elif ACCESS == "store":
        tl.store(data + lanes, 1, mask=mask)
    else:
        tl.atomic_add(data + lanes, 1, mask=mask)


@triton.jit
def _zero_negatives(data, size, HOW: tl.constexpr):
    lanes = tl.arange(0, 8)
    values = tl.load(data + lanes, mask=lanes < size, other=0)
    if HOW == "mask":
        tl.store(data + lanes, 0, mask=(lanes < size) & (values < 0))
    elif HOW == "reduced mask":
        tl.store(data + lanes, 0, mask=(lanes < size) & (tl.min(values[:, None], 1) < 0))
    elif HOW == "scatter":
        tl.store(data + tl.minimum(lanes, size - 1), 0, mask=values < 0)
    else:
        tl.store(data + lanes, tl.maximum(values, 0), mask=lanes < size)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("profile", "grid", "message"),
    [
        ("910b", (0,), "value 0 for parameter coreDim is invalid"),
        ("910b", (3, 0), "value 0 for parameter coreDim is invalid"),
        ("910b", (65_536,), "grid should be less than 65536"),
        ("910b", (256, 16, 16), "grid should be less than 65536"),
        ("910b", lambda arguments: (65_536,), "grid should be less than 65536"),
        ("310p", (1,), "Cannot find option named 'Ascend310P3'"),
    ],
)
def test_a_launch_that_the_chip_refuses_raises_before_it_runs(profile, grid, message):
    out = torch.zeros(65_536, dtype=torch.int32)
    with launch_rules(profile), pytest.raises(LaunchError, match=message):
        _mark[grid](out)
    assert not out.any()


def test_a_launch_with_ascend_options_runs_and_is_recorded():
    out = ints(0, 0, 0)
    with launch_rules() as launches:
        _mark[(2,)](out, multibuffer=False)
    assert out.tolist() == [1, 1, 0]
    assert [(x.kernel, x.grid, x.options) for x in launches] == [
        ("_mark", (2,), {"multibuffer": False})
    ]


def test_recording_alone_runs_nothing_and_notes_refusals():
    out = ints(0)
    with launch_rules(run=False, enforce=False) as launches:
        _mark[(65_535,)](out)
        _mark[(65_536,)](out)
    assert out.item() == 0
    assert [bool(launch.refusal) for launch in launches] == [False, True]


def test_the_rules_end_with_their_block():
    with launch_rules("310p"), memory_rules():
        pass
    out = ints(0, 0)
    _mark[(2,)](out[:1])
    assert out.tolist() == [1, 1]


def test_a_gather_must_clamp_its_masked_off_lanes():
    table, ids, out = ints(5, 6, 7), ints(2, 0, 3, 1), ints(0, 0, 0, 0)
    with memory_rules():
        with pytest.raises(MemoryRuleError, match="_gather: a masked-off lane of a gather"):
            _gather[(1,)](table, ids, out, 3, CLAMP=False)
        _gather[(1,)](table, ids, out, 3, CLAMP=True)
    assert out.tolist() == [7, 5, 0, 6]


def test_a_divided_index_makes_a_gather():
    with memory_rules(), pytest.raises(MemoryRuleError, match="masked-off lane of a gather"):
        _unpack[(1,)](ints(1, 2), torch.zeros(8, dtype=torch.int32), 8)


@pytest.mark.parametrize("access", ["load", "store", "atomic"])
def test_an_active_lane_may_not_leave_its_view_even_inside_the_storage(access):
    view = torch.zeros(8, dtype=torch.int32)[:5]
    with memory_rules():
        _touch[(1,)](view, ints(5), access)
        with pytest.raises(MemoryRuleError, match=f"an active lane of an? {access}"):
            _touch[(1,)](view, ints(6), access)


@pytest.mark.parametrize("how", ["mask", "reduced mask"])
def test_a_contiguous_store_may_not_be_masked_by_data(how):
    with memory_rules(), pytest.raises(MemoryRuleError, match="mask that depends on loaded data"):
        _zero_negatives[(1,)](ints(1, -2, 3), 3, how)


@pytest.mark.parametrize("how", ["select", "scatter"])
def test_data_may_choose_the_value_or_mask_a_scatter(how):
    data = ints(1, -2, 3)
    with memory_rules():
        _zero_negatives[(1,)](data, 3, how)
    assert data.tolist() == [1, 0, 3]


@triton.jit
def _draw(out, seed):
    lanes = tl.arange(0, 8)
    tl.store(out + lanes, tl.rand(tl.randint(seed, tl.program_id(0) + 5), lanes))


def test_the_mocked_chip_draws_tritons_own_random_numbers(monkeypatch):
    real, mocked = torch.zeros(2, 8)
    _draw[(1,)](real, -(2**40))
    monkeypatch.setattr(tl.random, "philox_impl", philox_32)
    _draw[(1,)](mocked, -(2**40))
    assert len(real.unique()) == 8
    assert torch.equal(mocked, real)
