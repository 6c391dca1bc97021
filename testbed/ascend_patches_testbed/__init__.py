"""Runs vllm-ascend's own platform, worker and runner on a CPU, with the chip mocked.

    import ascend_patches_testbed as testbed

    testbed.start("910b", "v1")  # before vLLM or Triton is imported

    from vllm import LLM

    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", **testbed.engine_arguments())

It is meant for small Llama-like models. `python -m ascend_patches_testbed.serve` is `vllm serve`.
"""

from ascend_patches_testbed.host import start
from ascend_patches_testbed.settings import engine_arguments, environment

__all__ = ["engine_arguments", "environment", "start"]
