"""Usage: drive_engine.py JOB.json RESULT.json. Feeds workloads to one engine, step by step.

It never imports ascend_patches: vLLM does, as a plugin, or no one does.
"""

import collections
import dataclasses
import json
import sys
from pathlib import Path

import ascend_patches_testbed as testbed
from vllm import LLM, SamplingParams


def generate(engine, requests):
    """Each request's greedy tokens. A request joins at the step that it names."""
    tokens, step = {}, 0
    while len(tokens) < len(requests):
        for index, request in enumerate(requests):
            if request["joins"] == step:
                sampling = SamplingParams(temperature=0, ignore_eos=True, **request["sampling"])
                engine.add_request(str(index), request["prompt"], sampling)
        if engine.has_unfinished_requests():
            for output in engine.step():
                if output.finished:
                    tokens[int(output.request_id)] = list(output.outputs[0].token_ids)
        step += 1
    return [tokens[index] for index in range(len(requests))]


def patch_records():
    package = sys.modules.get("ascend_patches")
    return package.status() if package else []


def counters(llm):
    """vLLM's own counters by their names, and each patch's calls by its id."""
    counts = collections.Counter({patch.id: patch.calls for patch in patch_records()})
    for metric in llm.get_metrics():
        counts[metric.name] += getattr(metric, "value", 0)
    return counts


def main(job_path, result_path):
    job = json.loads(Path(job_path).read_text())
    llm = LLM(**testbed.engine_arguments(disable_log_stats=False, **job["engine"]))
    workloads = {}
    for name, requests in job["workloads"].items():
        before = counters(llm)  # the warm-up calls the samplers too, and must not count
        tokens = generate(llm.llm_engine, requests)
        workloads[name] = {"tokens": tokens, "counts": counters(llm) - before}
    (sampler,) = llm.collective_rpc(lambda worker: type(worker.model_runner.sampler).__module__)
    result = {
        "workloads": workloads,
        "patches": {patch.id: dataclasses.asdict(patch) for patch in patch_records()},
        "sampler": sampler,
        "async_scheduling": llm.llm_engine.vllm_config.scheduler_config.async_scheduling,
    }
    Path(result_path).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
