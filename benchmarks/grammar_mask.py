"""Structured output's mask, beside vllm-ascend's."""

import torch

from benchmarks import fixes
from benchmarks.targets import Results, speedup


def headline(device: torch.device) -> Results:
    yield fixes.of_workload("v1_grammar_mask", device, who="kernels")


SUITES = {"headline": headline}
TARGETS = [speedup(20, "v1_grammar_mask")]
