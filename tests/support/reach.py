"""Notes which of the registry's targets the tests really call, for tests/reach to add up."""

import functools
import os
import sys
from pathlib import Path

from ascend_patches.core.gates import describe_range
from ascend_patches.patching import binding, layers


def name_of(patch_id, target):
    ranges = map(describe_range, (target.when.vllm, target.when.vllm_ascend))
    return " ".join(filter(None, (patch_id, str(target.symbol), target.code.path, *ranges)))


@functools.cache
def _note(patch_id, target):
    with Path(os.environ["REACHED_TARGETS"]).open("a") as file:
        print(name_of(patch_id, target), file=file)


@functools.cache
def record():
    if "REACHED_TARGETS" not in os.environ:
        return
    layered, bind = layers._layered, binding.Binding.bind

    def noting_layer(sharers, inner):
        call = layered(sharers, inner)

        def noting(*args, **kwargs):
            if not sys.modules["torch"].compiler.is_compiling():
                for layer in sharers:
                    _note(layer.patch_id, layer.target)
            return call(*args, **kwargs)

        return noting

    def noting_bind(self):
        bind(self)
        if self.target.action == "value":
            _note(self._layer.patch_id, self.target)

    layers._layered, binding.Binding.bind = noting_layer, noting_bind
