"""The worker that vLLM loads by name, so that the stand-ins reach spawned processes too."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from ascend_patches_testbed import interpreter, stand_ins


class TestbedWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        stand_ins.install()
        interpreter.set_up_once_a_launch()
        super().__init__(*args, **kwargs)
