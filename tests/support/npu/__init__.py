"""The device side of an Ascend host, mocked so that the real vllm-ascend wheels run on a CPU.

    from tests.support import npu
    npu.install("310p")      # once a process, before vLLM and Triton are imported
    import vllm_ascend.sample.sampler

Only the device is mocked: ``torch_npu``, what triton-ascend adds to Triton, and vllm-ascend's
compiled extension and build record. Whatever is not written down here is missing, as opposed to
silently accepted. Most tests want `tests.support.host`, which does this in another process.
"""

import os

from tests.support.npu.chips import CHIPS


def install(profile):
    """Give this process one chip of `profile`, a key of `CHIPS`. There is no undo."""
    os.environ.update(
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",  # keeps vLLM's HAS_TRITON true with no driver
        TORCHDYNAMO_DISABLE="1",
        VLLM_NO_USAGE_STATS="1",
    )
    # Late, because Triton reads its mode on import.
    from tests.support.npu import packages, tensors, triton_ascend

    tensors.keep_on_cpu()
    packages.install(CHIPS[profile])
    triton_ascend.install(CHIPS[profile])
