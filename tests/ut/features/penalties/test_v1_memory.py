"""V1's memory follows the tokens held, comes back, and has a cap on the device."""

import random
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ascend_patches.features.history.watched_output import WatchedOutput
from ascend_patches.features.penalties import v1_index, v1_ops, v1_table
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios
from ascend_patches.harness.request import Request
from tests.support.cases import STRENGTHS
from tests.support.op_drivers import Lists

pytestmark = pytest.mark.usefixtures("backend")
on_torch = pytest.mark.parametrize("backend", ["torch"], indirect=True)


def step(driver):
    driver.process(torch.zeros(1, driver.vocab, device=driver.device).expand(driver.step_rows, -1))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_one_long_request_costs_the_short_ones_nothing_and_its_memory_comes_back(mocker):
    on_device = []
    mocker.patch.object(v1_ops, "_with_triton", lambda _, step: on_device.append(step.table.nbytes))
    requests = [Request(list(range(n, n + 20)), [5], **STRENGTHS) for n in range(1025)]
    driver = Lists(requests, 151_936)
    driver.requests[-1] = Request()
    driver.outputs[-1] = WatchedOutput([], list(range(128_000)), True)
    tracemalloc.start()
    try:
        step(driver)
        driver.outputs[0] = WatchedOutput([2], [1], True)
        del driver.outputs[1][0]
        step(driver)
        held, _ = tracemalloc.get_traced_memory()
        del driver.requests[1:], driver.outputs[1:]
        step(driver)
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert max(on_device) <= 4 << 20
    assert held < 20 << 20
    assert on_device[-1] <= 32 << 10
    assert left < 1 << 20


def test_the_last_request_takes_everything_with_it_with_no_further_step():
    driver = Lists([Request([1], [2], **STRENGTHS)], 8)
    driver.process(torch.zeros(1, 8, device=driver.device))
    table = weakref.ref(driver.outputs[0].summary.owner.table)
    driver.outputs.clear()
    assert table() is None


@pytest.mark.parametrize("cap", [256, 1 << 23])
def test_results_stay_right_as_lists_grow_move_and_pass_the_cap(cap, mocker):
    mocker.patch.multiple(v1_table, _MOST_ON_DEVICE=cap, _WINDOW=100, _SMALLEST=16, _LEAST_SPARE=1)
    mocker.patch.object(v1_ops, "_LANES_AT_ONCE", 200)
    rng, tables = random.Random(0), mocker.spy(v1_ops, "_Step")
    driver = Lists([scenarios.penalised(rng, 2000, n, 3, 1) for n in (4, 500, 30)], 2000)
    for number in range(8):
        scenarios.compare(driver, penalties, torch.float32)
        driver.advance(
            [rng.choices(range(2000), k=count) for count in ((9, 1, 2), (1, 1, 1))[number % 2]]
        )
        if number % 3 == 2:
            driver.replace(1, scenarios.penalised(rng, 2000, 5 if number == 2 else 400, 3, 1))
    assert max(call.args[0].shape[1] for call in tables.call_args_list) <= cap


def test_tokens_that_all_share_one_bucket_are_still_found():
    driver = Lists([Request(list(range(1, 41)), [], [], **STRENGTHS)], 4000)
    scenarios.compare(driver, penalties, torch.float32)
    buckets = int(driver.outputs[0].summary.owner.table._rooms.max()) // v1_index.CELLS_A_BUCKET
    colliding = [buckets * n for n in range(40)]
    for number in (0, 0, 1, 0, 1):
        driver.requests[0].drafts = [colliding[-1], buckets * 41]
        driver.advance([colliding if number else [buckets * 3]])
        scenarios.compare(driver, penalties, torch.float32)


@on_torch
def test_one_token_a_step_stays_right_through_many_moves(mocker):
    mocker.patch.multiple(v1_table, _SMALLEST=16, _LEAST_SPARE=1)
    rng = random.Random(0)
    driver = Lists([scenarios.penalised(rng, 150, 2, 0, n % 2) for n in range(4)], 150)
    for _ in range(120):
        driver.advance([[rng.randrange(-1, 151)] for _ in range(4)])
        scenarios.compare(driver, penalties, torch.float32)


@on_torch  # Triton's interpreter runs on one thread only
def test_two_samplers_on_two_threads_share_nothing():
    def serve(seed):
        rng = random.Random(seed)
        driver = Lists([scenarios.penalised(rng, 200, 20, 3, 1) for _ in range(8)], 200)
        for _ in range(40):
            driver.advance([scenarios.tokens(rng, 2, 200) for _ in range(8)])
            driver.replace(rng.randrange(8), scenarios.penalised(rng, 200, 20, 3, 1))
            scenarios.compare(driver, penalties, torch.float32)
        return driver

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as threads:
            first, second = threads.map(serve, range(2))
    finally:
        sys.setswitchinterval(interval)
    assert first.outputs[0].summary.owner is not second.outputs[0].summary.owner
