"""Patches that run inside an ACL graph, or a compiled region, survive a replay.

A graph holds the model's forward pass, or all of a drafter's steps: its forward passes, its
logits, and a draw of its own. No release captures the target's logits or a sampler that we patch.
"""

import itertools
import re
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ascend_patches_testbed.record import DOWNLOAD, UPLOAD, Capture

from ascend_patches.core import runtime
from ascend_patches.core.registry import loader
from ascend_patches.harness.driver import CPU
from ascend_patches.harness.replacing import replaced
from tests.support.patched_host import on_patched_host

IN_A_GRAPH = re.compile(r"vllm\.model_executor\.|vllm_ascend\.(ops|models)\.|triton\.")
# The last three share one hook, which notes the shard that some logits come from.
REPLAYED = {"mrope", "launch_grid", "v1_reduce_sample"}
REPLAYED |= {"v1_penalties", "v1_rejection_penalties", "v1_bad_words"}
VOCAB, WIDTH = 100, 64
# Of mRoPE, and none that the chip's native operator takes.
LAYOUTS = [(128, (24, 20, 20), True, True), (128, (11, 11, 10), False, False)]


def assert_replays(call, inputs, refill, chip="910b"):
    """`call(*inputs)` gives tensors. `refill()` gives the inputs' next values."""
    with Capture(chip) as graph:
        results = call(*inputs)
    assert graph.calls, "nothing was captured"
    # A graph cannot wait, and a copy would read or write the host's old memory at each replay.
    assert graph.waits + [c for c in graph.calls if c.route in (UPLOAD, DOWNLOAD)] == []
    graph.forget_results()
    for _ in range(2):
        values = refill()
        # The first of these would read what the capture has left in a cache, with no values.
        expected = [result.clone() for result in call(*(value.clone() for value in values))]
        for kept, value in zip(inputs, values, strict=True):
            kept.copy_(value)
        graph.replay()
        torch.testing.assert_close(list(results), expected, rtol=0, atol=0)


@pytest.mark.vllm_ascend("==0.26.*")
def test_each_patch_that_a_graph_may_hold_is_replayed_here():
    patches = on_patched_host("910b", patches_in_a_graph)
    assert patches == REPLAYED


def patches_in_a_graph():
    from ascend_patches.patching.process import manager

    return {
        patch.id
        for patch in manager().patches
        if patch.source == loader.BUILT_IN
        and any(IN_A_GRAPH.match(t.symbol.module) and t.action != "value" for t in patch.targets)
    }


def replay_mrope(backend, is_compiled):
    from ascend_patches.features.mrope import check

    for head, sections, interleaved, neox in LAYOUTS:
        rope = check.layer(head, sections, interleaved, torch.float32, CPU, neox)
        for axes in (slice(None), 0):

            def inputs(rope=rope, axes=axes):
                positions, q, k = check.inputs(rope, 2, 2, 1)
                return positions[axes], q, k

            # What is traced leaves our one opaque operator in the graph, and that is captured.
            with (
                runtime.in_torch(["mrope"] if backend == "torch" else []),
                mock.patch.object(torch.compiler, "is_compiling", return_value=is_compiled),
            ):
                before = runtime.calls["mrope"]
                assert_replays(rope.forward_oot, inputs(), inputs)
                assert runtime.calls["mrope"] == before + 3


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.vllm_ascend(">=0.26")
def test_mrope_rotates_by_the_positions_of_each_replay(backend, is_compiled):
    on_patched_host("910b", replay_mrope, backend, is_compiled)


def replay_a_split_launch():
    from triton.runtime.jit import JITFunction

    from ascend_patches.features.launch_grid import kernels
    from ascend_patches.features.launch_grid.ops import launch_in_boxes

    def run(kernel, *args, grid, warmup, **options):
        kernel[grid](*args, **options)

    def number(cells):
        launch_in_boxes(run, JITFunction(kernels.number_programs.fn), (3, 3), (cells,), {}, limit=4)
        return [cells]

    fresh = partial(torch.full, (3, 3), -1, dtype=torch.int32)
    assert_replays(number, [fresh()], lambda: [fresh()])
    return number(fresh())[0].flatten().tolist()


@pytest.mark.vllm_ascend("==0.26.*")
def test_a_split_launch_replays_every_part():
    assert on_patched_host("910b", replay_a_split_launch) == list(range(9))


def head_of(weight, rank):
    """One rank's part of an LM head, as far as the logits processor looks."""
    own = weight[rank * WIDTH : (rank + 1) * WIDTH]
    return SimpleNamespace(
        quant_method=SimpleNamespace(apply=lambda head, hidden, bias=None: hidden @ own.T),
        num_org_embeddings_per_partition=min(WIDTH, VOCAB - rank * WIDTH),
        shard_indices=mock.Mock(num_org_elements_padded=WIDTH, org_vocab_start_index=rank * WIDTH),
    )


def replay_the_drafters_tokens(chip):
    """The last of two ranks, whose shard is short. The other offers nothing better."""
    from vllm.distributed import parallel_state
    from vllm_ascend.ascend_config import get_ascend_config
    from vllm_ascend.ops.vocab_parallel_embedding import AscendLogitsProcessor
    from vllm_ascend.spec_decode.llm_base_proposer import greedy_sample

    from ascend_patches.features.history.v1 import first_token

    processor, weight = AscendLogitsProcessor(VOCAB), torch.randn(2 * WIDTH, 8)
    head, config = head_of(weight, 1), get_ascend_config()
    group = SimpleNamespace(rank_in_group=1, all_gather=lambda own, dim: torch.cat((own, own), dim))

    def draft(hidden):
        return [greedy_sample(processor(head, hidden))]

    with replaced(parallel_state, "_TP", group), replaced(config, "enable_reduce_sample", True):
        assert_replays(draft, [torch.randn(4, 8)], lambda: [torch.randn(4, 8)], chip)
        with Capture(chip) as graph:
            (tokens,) = draft(hidden := torch.randn(4, 8))
        # The target's logits are never captured, so a replay leaves their shard as it was noted.
        targets = processor(head_of(weight, 0), hidden)
    # A step that gathers its logits turns the setting off, and the graph goes on with shards.
    hidden.copy_(torch.randn(4, 8))
    graph.replay()
    assert first_token(targets) == 0
    assert tokens.equal(WIDTH + (hidden @ weight[WIDTH:VOCAB].T).argmax(1))


@pytest.mark.parametrize("chip", ["910b", "310p"])
@pytest.mark.vllm_ascend(">=0.23,<0.30")
def test_a_drafter_takes_its_tokens_from_each_replays_own_shard(chip):
    on_patched_host(chip, replay_the_drafters_tokens, chip)


def replay_the_drafters_logits():
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    processor, head = LogitsProcessor(WIDTH), head_of(torch.randn(WIDTH, 8), 0)
    processor._gather_logits = lambda logits: logits  # one rank
    with mock.patch(
        "vllm_ascend.ops.vocab_parallel_embedding.lmhead_tp_enable", return_value=False
    ):
        fresh = partial(torch.randn, 4, 8)
        assert_replays(lambda hidden: [processor(head, hidden)], [fresh()], lambda: [fresh()])


@pytest.mark.vllm_ascend("<0.23")
def test_a_drafter_replays_its_whole_logits():
    on_patched_host("910b", replay_the_drafters_logits)


CACHE, STEPS = {}, itertools.count()
FAULTS = {
    "a wait": lambda x: [x * x[0].item()],
    "an upload": lambda x: [x + torch.ones(3).to(CPU, non_blocking=True)],
    "a host value": lambda x: [x * next(STEPS)],
    "a tensor that is kept": lambda x: [x + CACHE.setdefault("table", x.new_ones(3))],
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.vllm_ascend("==0.26.*")
def test_each_kind_of_fault_is_caught(fault):
    with pytest.raises(AssertionError):
        assert_replays(FAULTS[fault], [torch.randn(3)], lambda: [torch.randn(3)])
