"""Runs benchmarks, holds the results to their targets, and exits 1 if one is missed."""

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
import triton

from ascend_patches.core import runtime
from ascend_patches.device.profiles import PROFILES
from benchmarks import overheads, rotary, targets, v1, v2

VOCABULARIES = (32_000, 151_936, 262_144)
HEADLINE = {"requests": 256, "drafts": 3, "vocab": 151_936, "history": 1280}
Results = Iterator[dict[str, Any]]


def headline(device: torch.device) -> Results:
    yield v2.step("penalties", device, **HEADLINE)
    yield v2.step("bad_words", device, **HEADLINE)
    for requests in (1, 16):
        yield v2.admission(device, **{**HEADLINE, "requests": requests})
    for output, drafts in product((1024, 8192), (0, 3)):
        yield v1.step(device, requests=256, drafts=drafts, vocab=151_936, output=output)
    for tokens in (1, 256, 8192, 32_768, 131_072):
        yield rotary.step(device, tokens)
    yield overheads.measure(device)


def sweep(device: torch.device) -> Results:
    sizes = (1, 16, 128, 1024), (0, 3, 7)
    for vocab, requests, drafts in product(VOCABULARIES, *sizes):
        shape = {"requests": requests, "drafts": drafts, "vocab": vocab}
        for history in (128, 1280, 12_800, 128_000):
            yield v2.step("penalties", device, **shape, history=history)
        if vocab == HEADLINE["vocab"]:
            yield v2.step("bad_words", device, **shape, history=1280)


def v1_sweep(device: torch.device) -> Results:
    for requests, drafts, output in product((1, 16, 256), (0, 7), (128, 12_800)):
        yield v1.step(device, requests=requests, drafts=drafts, vocab=151_936, output=output)


def cpu(device: torch.device) -> Results:
    yield v1.step(device, requests=256, drafts=0, vocab=151_936, output=1024)


def main() -> int:
    suites = {suite.__name__: suite for suite in (headline, sweep, v1_sweep, cpu)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=suites)
    parser.add_argument("--out", type=Path, help="also write the results there, as JSON lines")
    args = parser.parse_args()
    if set(args.suites) != {"cpu"} and not torch.cuda.is_available():
        parser.error(
            "only the cpu suite runs without a CUDA GPU; on an NPU use ascend-patches bench"
        )
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{card}, torch {torch.__version__}, Triton {triton.__version__}. No figure is an NPU's.")
    results = []
    for name in args.suites:
        device = torch.device("cpu") if name == "cpu" else torch.device("cuda", 0)
        # Strict, so that a kernel that does not compile cannot be timed as if it had.
        runtime.configure(PROFILES[device.type], strict_mode=True)
        for result in suites[name](device):
            results.append(result)
            if args.out:
                args.out.write_text("".join(f"{json.dumps(row)}\n" for row in results))
    return 0 if targets.report(results) else 1


sys.exit(main())
