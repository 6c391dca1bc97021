"""Runs benchmarks, holds the results to their targets, and exits 1 if one is missed.

A benchmark is a module here, named after its feature, with `SUITES` and `TARGETS`.
"""

import argparse
import importlib
import json
import re
import sys
import time
import traceback
from itertools import chain
from pathlib import Path

import torch
import triton

from benchmarks import step, targets


def main(arguments: list[str]) -> int:
    files = sorted(Path(__file__).parent.glob("*.py"))
    features = [file.stem for file in files if re.search(r"(?m)^SUITES\b", file.read_text())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="FEATURE[.SUITE]",
        help=f"of {', '.join(features)}; by default, each one's first suite",
    )  # fmt: skip
    parser.add_argument("--out", type=Path, help="also write the results there, as JSON lines")
    parser.add_argument(
        "--only", nargs="+", default=[], choices=[*chain(*step.CHOICES.values())],
        help="narrow the step's suites to these runners, mixes, contenders and sizes",
    )  # fmt: skip
    args = parser.parse_args(arguments)
    for words in step.CHOICES.values():
        words[:] = [word for word in words if word in args.only] or words
    chosen = []
    for name in args.names or features:
        feature, _, suite = name.partition(".")
        if feature not in features:
            parser.error(f"there is no benchmark {feature!r}; choose from {', '.join(features)}")
        module = importlib.import_module(f"{__package__}.{feature}")
        if suite and suite not in module.SUITES:
            parser.error(f"{feature} has no suite {suite!r}; choose from {list(module.SUITES)}")
        chosen.append((module, suite or next(iter(module.SUITES))))
    on_gpu = torch.cuda.is_available()
    card = torch.cuda.get_device_name() if on_gpu else "No GPU: tiny sizes, but for a cpu suite"
    print(f"{card}, torch {torch.__version__}, Triton {triton.__version__}. No figure is an NPU's.")
    if any(module is not step for module, _ in chosen):
        print("A line has a shape, a speed-up, and each contender's host|device microseconds.")
    met, lines = True, []
    for module, suite in chosen:
        device = torch.device("cuda", 0) if on_gpu and suite != "cpu" else torch.device("cpu")
        results, started = [], time.monotonic()
        try:
            for result in module.SUITES[suite](device):
                results.append(result)
                lines.append(f"{json.dumps(result)}\n")
                if args.out:
                    args.out.write_text("".join(lines))
        except Exception:
            traceback.print_exc()
            met = False
        print(f"\n{suite} took {time.monotonic() - started:.0f} s.")
        met &= not any(map(targets.has_failed, results))
        if on_gpu or suite == "cpu":  # the interpreter's times mean nothing
            met &= targets.report(module.TARGETS, results)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
