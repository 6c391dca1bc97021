"""The part of a step that edits the logits in place, as penalties and bad words do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ascend_patches.harness.driver import Driver
from ascend_patches.harness.traffic import Options, Passages
from benchmarks.race import Work
from benchmarks.traffic import passages


def with_history(mix: Sequence[Options], history: int, **shape: int) -> Passages:
    return passages(mix, prompt=history - history // 5, output=history // 5, **shape)


def work(traffic: Passages, driver: Driver, process: Callable[[torch.Tensor], object]) -> Work:
    logits = torch.randn(driver.step_rows, driver.vocab, device=driver.device)

    def check() -> dict[str, Any]:
        process(logits)
        return {"answer": logits[-16:].cpu().numpy().copy()}

    return Work(lambda: process(logits), lambda: traffic.advance(driver), check)
