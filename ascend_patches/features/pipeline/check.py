"""An earlier chunk's output has let three requests go. Two of them have another step under way."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from ascend_patches.harness.checks import Check, assert_equal, listed


class _Reached(BaseException):
    """Ends the engine's step where it would schedule."""


def _held_requests(device: torch.device) -> None:
    from vllm.v1.engine.core import EngineCore

    def stop() -> None:
        raise _Reached

    requests = {
        name: SimpleNamespace(is_prefill_chunk=name == "middle chunk", next_decode_eligible_step=0)
        for name in ("last chunk", "middle chunk", "done")
    }
    under_way = SimpleNamespace(
        num_scheduled_tokens={"last chunk": 1, "middle chunk": 1, "gone": 1}
    )
    engine: Any = object.__new__(EngineCore)
    engine.batch_queue, engine.batch_queue_size = [(None, under_way, None)], 2
    engine.scheduler = SimpleNamespace(
        vllm_config=None, use_pp=True, requests=requests, has_requests=stop
    )
    with suppress(_Reached):
        engine.step_with_batch_queue()
    held = [name for name, request in requests.items() if request.next_decode_eligible_step]
    assert_equal(held, ["last chunk"])


CHECKS = {"v1_pipeline_chunks": Check(listed({"a prompt's last chunk": _held_requests}))}
