"""Sets the generator of a request whose prompt is being read to where its next token draws."""

import functools
from typing import Any

import torch
from torch import Tensor


def sample(original: Any, self: Any, logits: Tensor, input_batch: Any) -> Any:
    _set_generators(self, logits, input_batch)
    return original(self, logits, input_batch)


def sample_with_drafts(
    original: Any, self: Any, logits: Tensor, input_batch: Any, draft_logits: Any
) -> Any:
    _set_generators(self.sampler, logits, input_batch)
    return original(self, logits, input_batch, draft_logits)


def _set_generators(sampler: Any, logits: Tensor, batch: Any) -> None:
    generators: dict[int, torch.Generator] = sampler._source_generators
    for row in batch.is_prefilling_np.nonzero()[0] if generators else ():
        # A request that was preempted reads its output again, as part of its prompt.
        slot, known = int(batch.idx_mapping_np[row]), int(batch.prefill_len_np[row])
        if (generator := generators.get(slot)) is None:
            continue
        if generator.device.type == "cpu":
            # One number a token. This sampler keeps no prompt's length, so the prompt counts too.
            torch.rand(known, generator=generator.manual_seed(generator.initial_seed()))
        else:
            said = known - int(sampler.req_states.prompt_len.np[slot])
            generator.set_offset(said and said * _offset_of_a_draw(logits.shape[1], logits.device))


@functools.cache
def _offset_of_a_draw(vocab: int, device: torch.device) -> int:
    """It differs between releases of torch_npu."""
    generator = torch.Generator(device).manual_seed(0)
    torch.empty(vocab, dtype=torch.float32, device=device).exponential_(generator=generator)
    return generator.get_offset()
