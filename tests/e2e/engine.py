"""Runs an engine in a subprocess, and checks what it reports."""

import json
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.e2e import processes

DRIVER = Path(__file__).with_name("drive_engine.py")


@dataclass(frozen=True)
class Run:
    tokens: list  # one list a request
    counts: Counter  # how far vLLM's counters and the patches' calls rose during the requests
    ablated: dict  # "penalties" or "bad words" -> the tokens without them
    patches: dict  # id -> its status record; empty if the plugin was not loaded
    sampler: str  # the module of the runner's sampler
    async_scheduling: bool


def request(prompt, joins=0, **sampling):
    return {"prompt": prompt, "joins": joins, "sampling": sampling}


def run_engine(folder, engine, requests, *, runner, device, ablate=False, **env):
    """With `ablate`, the requests also run without their penalties, and without their words."""
    workloads = {"whole": requests}
    if ablate:
        workloads["penalties"] = _without(requests, "_penalty")
        workloads["bad words"] = _without(requests, "bad_words")
    job, result = folder / "job.json", folder / "result.json"
    job.write_text(json.dumps({"engine": engine, "workloads": workloads}))
    processes.run(
        [sys.executable, DRIVER, job, result],
        processes.environment(runner, device, VLLM_ENABLE_V1_MULTIPROCESSING="0", **env),
        folder / "engine.log",
    )
    report = json.loads(result.read_text())
    outcomes = report.pop("workloads")
    whole = outcomes.pop("whole")
    assert bool(report["patches"]) == (device is not None), "the plugin loads only where asked"
    return Run(
        tokens=whole["tokens"],
        counts=Counter(whole["counts"]),
        ablated={name: outcome["tokens"] for name, outcome in outcomes.items()},
        **report,
    )


def _without(requests, suffix):
    return [
        {**each, "sampling": {k: v for k, v in each["sampling"].items() if not k.endswith(suffix)}}
        for each in requests
    ]


def changed_by(run, feature):
    """The indices of the requests whose tokens differ when `feature` is left out."""
    pairs = zip(run.tokens, run.ablated[feature], strict=True)
    return [index for index, (whole, ablated) in enumerate(pairs) if whole != ablated]


def assert_requests_reached(run, patch, backend="triton"):
    """A kernel that fails gives way to torch, with the same tokens: only the back end shows it."""
    record = run.patches[patch]
    assert (record["state"], record["backend"]) == ("applied", backend), record["reason"]
    assert run.counts[patch] > 0


def assert_drafts_were_accepted_and_rejected(run):
    drafted = run.counts["vllm:spec_decode_num_draft_tokens"]
    assert 0 < run.counts["vllm:spec_decode_num_accepted_tokens"] < drafted


def assert_requests_were_preempted(run):
    assert run.counts["vllm:num_preemptions"] > 0
