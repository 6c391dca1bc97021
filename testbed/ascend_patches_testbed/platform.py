"""vLLM's CPU platform, kept as close to an accelerator's behaviour as a CPU allows."""

from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class TestbedPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        scheduler, parallel = vllm_config.scheduler_config, vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "ascend_patches_testbed.worker.TestbedWorker"
        asked = scheduler.async_scheduling, parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        # The CPU platform turns async scheduling off, which would hide its placeholders from the
        # samplers, and adds a process for the sake of thread pinning, which we can do without.
        scheduler.async_scheduling, parallel.distributed_executor_backend = asked

    @classmethod
    def import_kernels(cls) -> None:
        """The CUDA wheel has no CPU kernels to load."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Keep the GPU's tile sizes: the CPU's smaller ones only slow the interpreter down."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        """That runner has a sampler of its own, which Ascend never uses."""
        return False
