"""What the package costs each sampling option, as CPU time on the mocked chip. Not an NPU's time.

    python -m benchmarks.options                      # in an environment with vllm-ascend
    python -m benchmarks.options --only min_tokens bad_words --parts sampler --vocabulary 151936

Two forks of one process take turns on one core, one with the package and one without. The exit
status is 1 if an option takes over 1.2 times the release's time, or cannot be timed.
"""

import argparse
import asyncio
import ctypes
import gc
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import ascend_patches_testbed as testbed
from packaging.version import Version

from benchmarks.option_cases import CASES, END_OF_THOUGHT, THINK, Options, ids, of_this_release

LIMIT = 1.2
DRAFTS = 3
# Each column of the table, and the field of a `Case` that gives its size.
PARTS = {
    "admission": "admission",
    "stream": "admission",
    "engine": "engine",
    "sampler": "sampler",
    "join": "sampler",
    "drafts": "sampler",
}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc
_LEAST_ROUNDS, _MOST_ROUNDS, _SHORT_SECONDS = 9, 201, 0.0025
Work = Callable[[], object]


class Job(NamedTuple):
    name: str
    part: str
    size: int


class Failure(NamedTuple):
    cause: str


def _runner() -> Any:
    return "v2" if Version(metadata.version("vllm")) >= Version("0.34") else "v1"


@contextmanager
def _sampling(options: Options, part: str, args: argparse.Namespace) -> Iterator[Work]:
    """The sampler's part of a decode step. Every request has the options; only one, a grammar."""
    import torch
    from vllm_ascend.ascend_config import get_ascend_config

    from ascend_patches.features.thinking.ops import Markers
    from ascend_patches.harness.replacing import replaced
    from ascend_patches.harness.request import Request
    from ascend_patches.harness.v1 import V1Driver
    from ascend_patches.harness.v2 import v2_driver
    from ascend_patches.patching import kept
    from benchmarks.option_server import REASONING

    prompt, grammar = options.pop("prompt", [1]), options.pop("structured_outputs", lambda: None)
    words = [[token, 5] for token in ids(2 * len(options.pop("bad_words", ())))]  # two spellings
    known = {name: options.pop(name) for name in options.keys() & Request.__annotations__}
    drafts = [5] * DRAFTS * (part == "drafts")

    def request() -> Request:
        return Request(prompt, [4, 5], drafts, bad_words=words, **known, options=options)

    requests = [request() for _ in range(args.requests)]
    requests[0].structured_outputs = grammar()
    with replaced(get_ascend_config(), "vllm_config", SimpleNamespace(reasoning_config=REASONING)):
        driver = (v2_driver if _runner() == "v2" else V1Driver)(requests, args.vocabulary)
        if _runner() == "v2" and "thinking_token_budget" in known:
            kept.put(driver.sampler, Markers([THINK], [END_OF_THOUGHT]))  # as the runner does
            for index, one in enumerate(requests):
                driver.replace(index, one)
        seeded = torch.Generator().manual_seed(0)
        # In fp32, since a CPU only imitates fp16.
        logits = 3 * torch.randn(driver.step_rows, args.vocabulary, generator=seeded)
        fresh = torch.empty_like(logits)

        def step() -> None:
            if part == "join":
                driver.replace(len(requests) - 1, request())
            driver.step(fresh.copy_(logits))

        yield step


def _seconds_of(work: Work) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


class Side:
    """Prepares a job, and then times so many calls of it at each turn."""

    def __init__(self, config: Any, args: argparse.Namespace) -> None:
        self._config, self._args, self._open = config, args, ExitStack()
        self._loop = asyncio.new_event_loop()

    def start(self, patched: bool) -> None:
        from ascend_patches.patching.process import manager

        if patched:
            os.environ.update(ASCEND_PATCHES="1", ASCEND_PATCH_SELF_CHECK="0")
            manager.cache_clear()
            manager().start()
        self._loop.run_until_complete(self._start_server(patched))

    def answer(self, message: Job | int) -> float | Failure:
        try:
            return self._loop.run_until_complete(self._seconds_a_call(message))
        except Exception as error:
            return Failure(f"{type(error).__name__}: {' '.join(str(error).split())}"[:100])

    async def _start_server(self, patched: bool) -> None:
        from ascend_patches.server import refusals
        from benchmarks.option_server import Server

        self._server = Server(self._config)
        if patched:
            state = SimpleNamespace(engine_client=self._server.llm)
            app = SimpleNamespace(exception_handlers={}, state=state)
            refusals.in_http_server(lambda _: None, app)
        await self._server.warm_up()

    async def _seconds_a_call(self, message: Job | int) -> float:
        if isinstance(message, Job):
            self._open.close()
            gc.collect()
            self._work = self._open.enter_context(self._prepared(message))
            self._work()  # it fills the caches
            self._admits, message = PARTS[message.part] == "admission", 1
        times = [_seconds_of(self._work) for _ in range(message)]
        if self._admits:
            self._server.hang_up()
        # A call that follows another process finds the CPU's caches cold.
        return statistics.median(times)

    def _prepared(self, job: Job) -> Any:
        options = CASES[job.name].options(job.size)
        if job.part == "engine":
            return self._server.stepping(options, self._args.requests)
        if PARTS[job.part] == "admission":
            return self._server.admitting(options, streamed=job.part == "stream")
        return _sampling(options, job.part, self._args)


def _fork(side: Side, patched: bool) -> Callable[[Job | int], float | Failure]:
    ours, theirs = multiprocessing.Pipe()

    def serve() -> None:
        side.start(patched)
        gc.freeze()
        gc.disable()  # or a collection lands in one side's turn
        while True:
            theirs.send(side.answer(theirs.recv()))

    def ask(message: Job | int) -> Any:
        ours.send(message)
        return ours.recv()

    multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()
    theirs.close()
    return ask


def is_settled(ratios: list[float]) -> bool:
    """A ratio near the limit gets more rounds, on whichever side of it."""
    if len(ratios) < _LEAST_ROUNDS:
        return len(ratios) > 1 and max(ratios) < 0.6  # no noise is that large, and a sort is slow
    # At the limit a round is as likely over as under. This lead is three standard deviations.
    lead = sum(1 if ratio > LIMIT else -1 for ratio in ratios)
    return lead**2 >= 9 * len(ratios) or len(ratios) >= _MOST_ROUNDS


def compare(release: Any, package: Any, job: Job) -> tuple[float, float] | Failure:
    """The median ratio of the rounds, and the release's least time. Or why the release fails."""
    first = release(job)
    if isinstance(first, Failure):
        return first
    ratios, least = [], first
    times = {package: package(job)}
    while not any(isinstance(found, Failure) for found in times.values()):
        if release in times:
            ratios.append(times[package] / times[release])
            least = min(least, times[release])
        if is_settled(ratios):
            return statistics.median(ratios), least
        order = (release, package) if len(ratios) % 2 else (package, release)
        calls = 5 if least < _SHORT_SECONDS else 1
        times = {side: side(calls) for side in order}
    raise RuntimeError(f"{job} cannot be timed: {list(times.values())}")


def jobs_of(name: str, part: str) -> list[Job]:
    usual = getattr(CASES[name], PARTS[part])
    # With draft tokens the V1 runner ignores these, so there is no time to compare.
    if not usual or (part == "drafts" and _runner() == "v1" and name in ("min_p", "logit_bias")):
        return []
    return [Job(name, part, size) for size in ([usual, 10 * usual] if usual > 1 else [usual])]


def _report(release: Any, package: Any, names: list[str], parts: list[str]) -> bool:
    """Print the table, and tell whether every ratio is within the limit."""
    print(
        "A cell has the ratio at the usual size, at ten times that, and the release's first time."
    )
    print(f"\n| Option | {' | '.join(parts)} |\n|{' --- |' * (1 + len(parts))}")
    ratios, notes = [], []
    for name in names:
        cells = []
        for part in parts:
            shown, times = [], []
            for job in jobs_of(name, part):
                if isinstance(found := compare(release, package, job), Failure):
                    notes.append(f"The release fails {name}, {part}, {job.size:,}: {found.cause}")
                    shown.append("none")
                    continue
                ratios.append(found[0])
                times.append(f" ({found[1] * 1e3:.2f} ms)")
                shown.append(f"**{found[0]:.2f}**" if found[0] > LIMIT else f"{found[0]:.2f}")
            cells.append(", ".join(shown) + "".join(times[:1]) or "-")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("", *notes, sep="\n")
    return bool(ratios) and max(ratios) <= LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--vocabulary", type=int, default=32_000, help="of the sampler")
    parser.add_argument("--requests", type=int, default=64, help="in a step")
    args = parser.parse_args()
    # The other chips launch kernels, and the mock's time for one says nothing.
    testbed.start("310p", _runner(), patches=False)
    os.environ.update(ASCEND_PATCHES="0", VLLM_LOGGING_LEVEL="ERROR")
    from ascend_patches.harness import worker
    from benchmarks.option_server import configure

    logging.disable(logging.WARNING)
    worker.start()
    # Or the time of a large tensor is that of its page faults, in one fork and not in the other.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        config = configure(Path(folder), 151_936, args.requests)
        release, package = (_fork(Side(config, args), patched) for patched in (False, True))
        names = [name for name in of_this_release() if name in args.only]
        sys.exit(not _report(release, package, names, args.parts))


if __name__ == "__main__":
    main()
