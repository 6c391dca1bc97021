"""Takes back the draw of a request whose prompt goes on, since the runner discards its token."""

from typing import Any

from torch import Generator

from ascend_patches.core import runtime
from ascend_patches.features.noise.ops import host_generator

# What the runner then subtracts from the offset. It is one draw on a GPU, but not on every NPU.
_RUNNERS_REWIND = 4


def sample(original: Any, self: Any, logits: Any, spec_decode_metadata: Any) -> Any:
    generators = self.input_batch.generators
    # With enable_async_exponential the noise, `q`, was drawn before this.
    if not (generators and self.num_discarded_requests) or hasattr(
        self.sampler.topk_topp_sampler, "q"
    ):
        return original(self, logits, spec_decode_metadata)
    rows = self.discard_request_indices.np[: self.num_discarded_requests].tolist()
    on_device: list[Generator] = [generators[row] for row in rows if row in generators]
    on_host = list(map(host_generator, on_device)) if runtime.profile.name == "310p" else []
    offsets = [generator.get_offset() for generator in on_device]
    states = [generator.get_state() for generator in on_host]
    output = original(self, logits, spec_decode_metadata)
    for generator, offset in zip(on_device, offsets, strict=True):
        generator.set_offset(offset + _RUNNERS_REWIND)
    for generator, state in zip(on_host, states, strict=True):
        generator.set_state(state)
    return output
