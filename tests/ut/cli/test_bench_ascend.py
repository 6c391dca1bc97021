"""`bench` on the step, and the traffic that it times."""

import argparse
import time
from collections import Counter

import pytest
import torch

from ascend_patches.cli import bench
from ascend_patches.harness import traffic
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.own_time import OwnTime
from ascend_patches.harness.v1 import V1Driver
from tests.support.patched_host import on_patched_host

V1 = pytest.mark.vllm("==0.23.*")


def _bench(patch):
    return bench.run(argparse.Namespace(ids=[patch], save=None)).data["results"]


@pytest.mark.parametrize(
    "patch",
    [
        pytest.param("v1_step", marks=pytest.mark.vllm("==0.13.*")),
        pytest.param("v2_step_310p", marks=pytest.mark.vllm("==0.35.*")),
    ],
)
def test_bench_times_the_step_in_each_kind_of_traffic(patch):
    rows = on_patched_host("310p", _bench, patch)
    names = [mix.name for mix in traffic.MIXES.values()]
    assert [(r["patch"], r["workload"].partition(",")[0]) for r in rows] == [
        (patch, name) for name in names
    ]
    assert all(row["patched_us"] for row in rows), rows
    assert rows[0]["original_us"]


def _server(mix, requests, **more):
    logits = traffic.made_up_logits(64, torch.float32, CPU)
    text = traffic.made_up_text(64)
    return traffic.Traffic(V1Driver, traffic.MIXES[mix], requests, logits, text, 8, **more)


def _joins():
    server, joins, rebuilt = _server("api", 300, client={"min_tokens": 999}), [], Counter()
    first, batch = Counter(r.top_k for r in server.requests[:-1]), server._driver.batch
    for _ in range(60):
        before, joiners = batch.sampling_metadata, server.next_step()
        server.join(joiners)
        joins.append(len(joiners))
        rebuilt[bool(joiners), batch.sampling_metadata is not before] += 1
        assert batch.top_k_cpu[:301].tolist() == [r.top_k or 64 for r in server.requests]
    return first, joins, set(rebuilt), server.requests[-1].min_tokens


@V1
def test_a_request_lasts_300_steps_and_only_a_join_makes_new_metadata():
    first, joins, rebuilt, client = on_patched_host("310p", _joins)
    assert first == {20: 195, None: 105}
    assert 40 < sum(joins) < 80
    assert max(joins) > 1
    assert (rebuilt, client) == ({(True, True), (False, False)}, 999)


def _own_ticks():
    from vllm.v1.worker.gpu_input_batch import InputBatch

    from ascend_patches.patching import binding

    server, clock = _server("chat", 2), [0.0]
    time.perf_counter = lambda: clock[0]
    (site,) = (each for each in binding.sites() if each.wrapper is InputBatch.add_request)

    def taking(seconds, function):
        def slow(*args):
            clock[0] += seconds
            return function(*args)

        return slow

    site.original = taking(100, site.original)
    site.set_layers([site.layers[0]._replace(code=taking(1, lambda inner, *args: inner(*args)))])
    plain = site.call
    seconds = OwnTime().seconds_in(server.join, server.next_step_with({}))
    return seconds, clock[0], site.call is plain


@V1
def test_only_the_patches_share_of_a_join_is_counted():
    assert on_patched_host("310p", _own_ticks) == (1, 101, True)
