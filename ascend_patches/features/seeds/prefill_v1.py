"""Takes back the draw of a request whose prompt goes on, since the runner discards its token."""

from typing import Any

from torch import Generator

from ascend_patches.features.seeds.host_generators import already_paired
from ascend_patches.patching import kept
from ascend_patches.patching.overrides import also_on_overrides

# What the runner then subtracts from the offset. It is one draw on a GPU, but not on every NPU.
_RUNNERS_REWIND = 4


class _Offsets(dict[int, int]):
    """By row, from before the noise was drawn ahead."""


def draw_ahead(
    original: Any, self: Any, b_s: int, head_dim: int, generators: dict[int, Generator]
) -> None:
    """With enable_async_exponential the noise is drawn before the model runs."""
    kept.put(self, _Offsets({row: own.get_offset() for row, own in generators.items()}))
    original(self, b_s, head_dim, generators)


@also_on_overrides
def sample(original: Any, self: Any, logits: Any, spec_decode_metadata: Any) -> Any:
    generators, earlier = self.input_batch.generators, kept.of(self.sampler, _Offsets)
    if earlier:
        kept.put(self.sampler, _Offsets())
    if not (generators and self.num_discarded_requests):
        return original(self, logits, spec_decode_metadata)
    discarded = self.discard_request_indices.np[: self.num_discarded_requests].tolist()
    rows = [row for row in discarded if row in generators]
    on_device: list[Generator] = [generators[row] for row in rows]
    on_host = already_paired(on_device)
    offsets = [earlier.get(row, generators[row].get_offset()) for row in rows]
    states = [generator.get_state() for generator in on_host]
    output = original(self, logits, spec_decode_metadata)
    for generator, offset in zip(on_device, offsets, strict=True):
        generator.set_offset(offset + _RUNNERS_REWIND)
    for generator, state in zip(on_host, states, strict=True):
        generator.set_state(state)
    return output
