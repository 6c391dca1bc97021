from functools import partial
from typing import Any

import torch

from ascend_patches.features.mrope.check import forward, inputs, layer
from ascend_patches.harness import trials
from ascend_patches.harness.checks import Workload
from ascend_patches.harness.probe import Model, Probe


def _layer_and_inputs(model: Model, tokens: int) -> tuple[Any, list[torch.Tensor]]:
    head, sections, interleaved, *heads = model.rotary
    rope = layer(head, list(sections), interleaved, model.dtype, model.device)
    return rope, inputs(rope, tokens, *heads)


def _compare(model: Model) -> None:
    rope, (positions, q, k) = _layer_and_inputs(model, 4 if model.device.type == "cpu" else 300)
    expected = rope.forward_native(positions[:, 1:-1], q[1:-1].clone(), k[1:-1].clone())

    def run() -> list[torch.Tensor]:
        # The first token and the last are guards.
        both = torch.cat((q, k, k), 1)
        views = both[1:-1].split((q.shape[1], k.shape[1], k.shape[1]), 1)[:2]
        return [*forward(rope)(positions[:, 1:-1], *views), both[[0, -1]]]

    # The reference rounds after every product; the kernel, once.
    trials.assert_repeats(run, [*expected, torch.cat((q, k, k), 1)[[0, -1]]], model.device, ulps=8)


def _workload(model: Model) -> Workload:
    rope, arguments = _layer_and_inputs(model, 512)
    return Workload("512 tokens", partial(forward(rope), *arguments))


PROBES = {"mrope": Probe({"mrope"}, _compare, _workload, release_may_serve=True)}
