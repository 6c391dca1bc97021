from unittest import mock

import pytest
import torch

from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1Driver
from tests.support.patched_host import on_patched_host


def read_before_the_table():
    """Whether a kernel reads the count before the first, and whether that memory is the table's."""
    from triton.runtime.interpreter import interpreter_builder as builder

    driver = V1Driver([Request(drafts=[1, 1], temperature=0.7, seed=0), Request(drafts=[1])], 4)
    table, load, read = driver.spec_metadata.cu_num_draft_tokens, builder.create_masked_load, set()

    def record(pointers, mask, *args):
        read.update(pointers.data[mask.data.astype(bool)].tolist())
        return load(pointers, mask, *args)

    with mock.patch.object(builder, "create_masked_load", record):
        driver.step(torch.randn(driver.step_rows, 4))
    before = table.data_ptr() - table.element_size()
    return before in read, before >= table.untyped_storage().data_ptr()


@pytest.mark.vllm_ascend("<0.27,!=0.18.*")
def test_the_kernels_read_only_the_tables_own_memory():
    without = on_patched_host("910b", read_before_the_table, without=["v1_draft_bounds"])
    assert without == (True, False)
    assert on_patched_host("910b", read_before_the_table) == (True, True)
