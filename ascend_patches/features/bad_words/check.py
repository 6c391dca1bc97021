from collections.abc import Iterator
from functools import partial

import torch

from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.harness import scenarios
from ascend_patches.harness.checks import Case, Check, float_dtypes
from ascend_patches.harness.request import Request
from ascend_patches.harness.v1 import V1DraftDriver, V1Driver
from ascend_patches.harness.v2 import V2Driver


class V2BadWordsDriver(V2Driver):
    state_class = "vllm.v1.worker.gpu.sample.bad_words:BadWordsState"


class Driver310(V2Driver):
    def process(self, logits: torch.Tensor) -> torch.Tensor:
        batch = self.input_batch
        rows = (batch.expanded_idx_mapping, batch.idx_mapping_np)
        self.sampler._apply_bad_words(logits, *rows, batch.input_ids, batch.expanded_local_pos)
        return logits


def _cases(
    driver: scenarios.MakeDriver, dtypes: list[torch.dtype], device: torch.device
) -> Iterator[Case]:
    return scenarios.cases(driver, scenarios.censored, bad_words, dtypes, device)


def _v1_cases(device: torch.device) -> Iterator[Case]:
    for label, driver in (("sampler", V1Driver), ("rejection", V1DraftDriver)):
        for case in _cases(driver, [torch.float32], device):
            yield Case(f"{label}: {case.name}", case.run)


def _v2_cases(device: torch.device) -> Iterator[Case]:
    return _cases(V2BadWordsDriver, float_dtypes(), device)


def _310p_cases(device: torch.device) -> Iterator[Case]:
    def prompt_does_not_count() -> None:
        request = Request([5], [10, 11], [12], bad_words=[[5, 10, 11, 70], [10, 11, 12, 60]])
        scenarios.compare(Driver310([request], 128, device), bad_words, torch.float32)

    yield Case("a word that starts in the prompt", prompt_does_not_count)
    yield from _cases(Driver310, [torch.float32], device)


CHECKS = {
    patch: Check(cases, partial(scenarios.workload, driver, scenarios.censored, 3))
    for patch, cases, driver in (
        ("v1_bad_words", _v1_cases, V1DraftDriver),
        ("v2_bad_words", _v2_cases, V2BadWordsDriver),
        ("v2_bad_words_310p", _310p_cases, Driver310),
    )
}
