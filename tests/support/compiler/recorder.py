"""Writes, as JSON, the launches that the patches' checks make on a 910B. It needs vLLM.

python -m tests.support.compiler.recorder FILE
"""

import copy
import inspect
import json
import os
import sys
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import MethodType
from unittest import mock

os.environ.update(ASCEND_PATCHES_DEVICE="910b", ASCEND_PATCHES_STRICT="1", TRITON_INTERPRET="1")

import torch
from triton.runtime.interpreter import GridExecutor

from ascend_patches.device import backend
from ascend_patches.features.history import slots
from ascend_patches.features.mrope.check import LAYOUTS
from ascend_patches.features.step import warm_up
from ascend_patches.features.step.rows import KERNEL_VOCABULARIES
from ascend_patches.harness import worker
from ascend_patches.harness.checks import Model, check_of
from ascend_patches.harness.driver import CPU
from ascend_patches.patching.process import manager

FLOATS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
TYPES = FLOATS | {torch.int8: "i8", torch.int32: "i32", torch.int64: "i64"}
# The second is no multiple of 16 or 32, which Triton compiles apart.
VOCABULARIES = (151_936, 50_257)


def models_for(patch):
    model = Model(CPU, VOCABULARIES[0], torch.float32, 4096, requests=2)
    if patch.operation == "mrope":
        return [replace(model, dtype=d, rotary=r) for d, r in product(FLOATS, LAYOUTS.values())]
    return [replace(model, dtype=d, vocab=v) for d, v in product(FLOATS, VOCABULARIES)]


class Recorder:
    """A compile is slow, so a launch is kept only if it gives some argument a new type.

    In a trial, each set of constants counts apart. In a case, only each set of flags does, since
    its sizes are no model's.
    """

    def __init__(self):
        self.launches, self.seen, self.in_trial, self.is_idle = [], set(), True, False
        self.wanted = self.running = None  # operations

    def note(self, executor, *args, **options):
        kernel = executor.fn
        named = {name: value for name, value in options.items() if name in executor.arg_names}
        given = inspect.signature(kernel).bind(*args, **named).arguments
        given = {k: TYPES[v.dtype] if torch.is_tensor(v) else v for k, v in given.items()}
        constants = tuple(given[name] for name in executor.constexprs)
        flags = tuple(value for value in constants if isinstance(value, bool))
        types = [pair for pair in given.items() if isinstance(pair[1], str)]
        types.append(("rows are aligned", given.get("stride", 0) % 16 == 0))
        forms = set(product([kernel], [flags, constants] if self.in_trial else [flags], types))
        if forms - self.seen:
            self.seen |= forms
            self.launches.append((f"{kernel.__module__}:{kernel.__name__}", list(given.values())))

    def run_both(self, operation, with_triton, with_torch, *arguments):
        """The interpreter is too slow for these sizes, so torch gives the check its answer."""
        if inspect.ismethod(with_triton):  # its owner must not think that the kernel has run
            with_triton = MethodType(with_triton.__func__, copy.copy(with_triton.__self__))
        with mock.patch.multiple(self, is_idle=True, running=operation):
            with_triton(*arguments)
        return with_torch(*arguments)


def record():
    recorder, execute, warm_up_steps = Recorder(), GridExecutor.__call__, slots.warm_up_steps

    def launch(executor, *args, **options):
        if (
            executor.fn.__module__.startswith("ascend_patches.")
            and recorder.running == recorder.wanted
        ):
            recorder.note(executor, *args, **options)
        if not recorder.is_idle:
            execute(executor, *args, **options)

    with (
        mock.patch.object(GridExecutor, "__call__", launch),
        mock.patch.object(backend, "run", recorder.run_both),
        # A CPU warms up only the first form. The last has int64 slots, which no driver has.
        mock.patch.object(slots, "warm_up_steps", lambda *args: warm_up_steps(*args)[::-1]),
    ):
        manager().start()
        worker.start()
        checks = {p: check_of(p) for p in manager().patches if p.operation not in (None, "step")}
        for patch, check in checks.items():
            recorder.wanted = patch.operation
            for model in models_for(patch):
                check.compare(model)
        recorder.in_trial, recorder.is_idle = False, True
        for patch, check in checks.items():
            recorder.wanted = patch.operation
            for case in check.cases(CPU):
                # With vLLM's kernels idle too, it may fail. Other tests hold it to its answer.
                with suppress(Exception):
                    case.run()
        # The step compiles every form at the start. Each is slow, so the sizes share the dtypes.
        recorder.wanted, recorder.in_trial = None, True
        vocabularies = (*VOCABULARIES, KERNEL_VOCABULARIES[-1])
        dtypes = (torch.bfloat16, torch.float16, torch.float32)
        for vocab, dtype in zip(vocabularies, dtypes, strict=True):
            warm_up.launch_everything("v1", vocab, dtype, CPU)
        warm_up.launch_everything("v2", vocabularies[0], dtypes[0], CPU)
        # The one kernel of no operation: `launch_grid` tries the chip with it.
        recorder.in_trial = False
        grid = next(patch for patch in manager().patches if patch.id == "launch_grid")
        check_of(grid).workload(CPU).step()
    return recorder.launches


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(record()))
