"""The device side of an Ascend host, mocked so that the real vllm-ascend wheels run on a CPU.

    from ascend_patches_testbed import npu
    npu.install("310p")      # once a process, before vLLM and Triton are imported
    import vllm_ascend.sample.sampler

Only the device is mocked: ``torch_npu``, what triton-ascend adds to Triton, and vllm-ascend's
compiled extension and build record. Whatever is not written down here is missing, as opposed to
silently accepted. Most tests want `tests.support.host`, which does this in another process.
"""

import os
import sys

from ascend_patches_testbed.npu.chips import CHIPS


def install(profile, *, triton=True):
    """Give this process one chip of `profile`, a key of `CHIPS`. There is no undo."""
    os.environ.update(
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",  # keeps vLLM's HAS_TRITON true with no driver
        TORCHDYNAMO_DISABLE="1",
        VLLM_NO_USAGE_STATS="1",
    )
    if not triton:
        sys.modules["triton"] = None
    # An Ascend host builds vLLM with no CUDA extension, and the one in the wheel cannot load.
    sys.modules["vllm.cumem_allocator"] = None
    # Late, because Triton reads its mode on import.
    from ascend_patches_testbed.npu import collectives, packages, tensors

    tensors.keep_on_cpu()
    collectives.use_gloo()
    packages.install(CHIPS[profile])
    if triton:
        from ascend_patches_testbed.npu import triton_ascend

        triton_ascend.install(CHIPS[profile])
