"""vLLM's own rotary layer, eager and compiled, against its `forward_native`."""

import pytest
import torch

import ascend_patches
from ascend_patches.features.mrope import check as mrope
from ascend_patches.harness.checks import assert_close
from ascend_patches.harness.driver import CPU
from tests.support.samplers import record_of

LAYOUTS = {"contiguous": (128, [16, 24, 24], False), "interleaved": (128, [24, 20, 20], True)}


@pytest.fixture(autouse=True)
def _patched(start, rules):
    start()
    rules()


def assert_rotates(rope, forward, tokens, axes=slice(None)):
    positions, q, k = mrope.inputs(rope, tokens, 3, 1)
    expected = rope.forward_native(positions[axes], q.clone(), k.clone())
    for pair in zip(forward(positions[axes], q, k), expected, strict=True):
        assert_close(*pair, ulps=8)


@pytest.mark.parametrize("axes", [slice(None), 0], ids=["images", "text"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", ["forward_cuda", "forward_cpu"])
def test_the_layer_rotates_by_each_calls_own_positions(method, layout, axes):
    rope = mrope.layer(*LAYOUTS[layout], torch.float32, CPU)
    for _ in range(2):
        assert_rotates(rope, getattr(rope, method), 3, axes)
    assert (record_of("mrope").calls, record_of("mrope").backend) == (2, "triton")


def test_a_compiled_layer_is_one_graph_for_every_batch_size():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    rope = mrope.layer(*LAYOUTS["interleaved"], torch.float32, CPU)
    rope._forward_method = rope.forward_cuda  # what a platform with custom ops binds
    compiled = torch.compile(rope, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 7):
        assert_rotates(rope, compiled, tokens)
    (graph,) = graphs
    assert "ascend_patches.mrope" in graph.code
    assert record_of("mrope").calls == 2


def test_a_layer_with_a_layout_of_its_own_is_left_alone(mocker):
    rope = mrope.layer(*LAYOUTS["contiguous"], torch.float32, CPU)
    rope.__class__ = type("OwnLayout", (type(rope),), {"forward_native": mocker.Mock()})
    rope.forward_cuda(*mrope.inputs(rope, 2, 1, 1))
    assert record_of("mrope").calls == 0


def test_a_layer_that_was_built_patched_goes_back_to_vllms_kernel(rules):
    rope = mrope.layer(*LAYOUTS["contiguous"], torch.float32, CPU)
    bound = rope.forward_cuda
    ascend_patches.revert()
    launches = rules(run=False)
    bound(*mrope.inputs(rope, 2, 1, 1))
    assert [launch.kernel for launch in launches] == ["_triton_mrope_forward"]


def test_a_graph_that_was_cached_with_the_patch_is_not_loaded_without_it():
    from vllm import envs
    from vllm.config.utils import hash_factors

    # The settings stay as they are, as when a gate and not a toggle decides.
    with_patch = hash_factors(envs.compile_factors())
    assert hash_factors(envs.compile_factors()) == with_patch
    ascend_patches.revert()
    assert hash_factors(envs.compile_factors()) != with_patch
