"""What only a real accelerator can show. Run with `pytest tests/ut/features` on a CUDA GPU."""

import random
from contextlib import contextmanager

import pytest
import torch
import triton

from ascend_patches.core import runtime
from ascend_patches.core.profiles import PROFILES
from ascend_patches.features.bad_words.reference import bad_words
from ascend_patches.features.history import slots
from ascend_patches.features.launch_grid import kernels
from ascend_patches.features.mrope import ops as mrope
from ascend_patches.features.penalties.reference import penalties
from ascend_patches.harness import scenarios
from ascend_patches.harness.request import Request
from tests.support.op_drivers import Lists, ListWords, Slots, SlotWords
from tests.ut.features.mrope.test_ops import QWEN3, by_complex_numbers, inputs


@pytest.fixture(autouse=True)
def _gpu_profile(mocker):
    mocker.patch.multiple(runtime, profile=PROFILES["cuda"], strict=True)


@contextmanager
def no_sync_and_no_compile():
    compiled = []
    triton.knobs.runtime.jit_cache_hook = lambda **details: compiled.append(details["repr"])
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
        triton.knobs.runtime.jit_cache_hook = None
    assert compiled == []


def test_the_guard_catches_a_sync_and_a_compile():
    logits = torch.zeros(2, 7, device="cuda", dtype=torch.float64)
    with pytest.raises(RuntimeError, match="synchroniz"), no_sync_and_no_compile():
        logits.sum().item()
    with pytest.raises(AssertionError), no_sync_and_no_compile():
        kernels.apply(logits)


def test_after_the_warm_up_no_v2_batch_waits_or_compiles():
    rng, vocab = random.Random(0), 50_257
    empty = Slots([Request([0])], vocab)
    for logits, step in slots.warm_up_steps(vocab, [torch.float32], empty.total_lens.device):
        empty.penalties.apply(logits, step, 1)
        empty.words.apply(logits, step)
    for count in (1, 2, 16, 17, 300):
        driver = Slots([scenarios.penalised(rng, vocab, 99, 9, 3) for _ in range(count)], vocab)
        step = driver.step()
        for stride in (vocab, 50_304):
            logits = torch.randn(4 * count, stride, device="cuda")[:, :vocab]
            with no_sync_and_no_compile():
                for _ in range(20):
                    driver.penalties.apply(logits, step, count)
                    driver.words.apply(logits, step)


def test_after_the_warm_up_no_v1_batch_waits_or_compiles():
    from ascend_patches.features.penalties import v1_ops as penalty_ops

    rng = random.Random(0)
    penalty_ops.warm(torch.device("cuda", 0))
    for count, drafts in ((1, 0), (2, 1), (16, 3), (301, 7)):
        for make, request in ((Lists, scenarios.penalised), (ListWords, scenarios.censored)):
            driver = make([request(rng, 5000, 99, 9, drafts) for _ in range(count)], 5000)
            logits = torch.randn(len(driver.rows()), 5000, device="cuda")
            with no_sync_and_no_compile():
                driver.process(logits)


@pytest.mark.parametrize(("make", "answer"), [(Slots, penalties), (SlotWords, bad_words)])
def test_65536_rows(make, answer):
    requests = [
        Request([0], [n % 9], [*range(20, 35)], 1.2, 0.3, 0.1, [[21, 7], [n % 9, 8]])
        for n in range(4096)
    ]
    scenarios.compare(make(requests, 40), answer, torch.float32)


def test_offsets_past_two_to_the_31st():
    logits = torch.ones(16_384, 151_936, dtype=torch.float16, device="cuda")
    requests = [
        Request([0], [5], [6] * 15, presence_penalty=1.0, bad_words=[[9]]) for _ in range(1024)
    ]
    for make in (Slots, SlotWords, Lists):
        make(requests, 151_936).process(logits)
    assert logits[-1, [4, 5, 6, 9]].tolist() == [1, -1, -1, -torch.inf]


def test_a_captured_mrope_reads_new_positions_at_each_replay():
    positions, q, k, cache, angles, _ = inputs(64, *QWEN3[:2])
    mrope.rotate(positions, q, k, cache, *QWEN3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rotated, _ = mrope.rotate(positions, q, k, cache, *QWEN3)
    positions.random_(50)
    graph.replay()
    torch.testing.assert_close(rotated, by_complex_numbers(positions, q, angles, *QWEN3))
