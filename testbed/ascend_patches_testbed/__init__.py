"""Makes vLLM's official CUDA wheel generate on a CPU, with Triton kernels interpreted.

    import ascend_patches_testbed as testbed

    testbed.set_environment(runner="v2")  # before vLLM or Triton is imported

    from vllm import LLM

    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", **testbed.engine_arguments())

It stands in for the device. The scheduler, the runners and the samplers stay vLLM's own. It is
meant for small Llama-like models, and does nothing unless ASCEND_PATCHES_TESTBED=1.
"""

from ascend_patches_testbed.settings import engine_arguments, environment, set_environment

__all__ = ["engine_arguments", "environment", "set_environment"]
