"""vLLM 0.26 alone writes each stage's result back into the model's 16-bit logits."""

from typing import Any

from torch import Tensor


def apply_sampling_params(
    original: Any, self: Any, logits: Tensor, slots: Tensor, slots_np: Any, *args: Any, **more: Any
) -> Tensor:
    temperatures = self.sampling_states.temperature.np[slots_np]
    # The other stages only ban tokens, which loses nothing.
    if (
        ((temperatures != 0) & (temperatures != 1)).any()
        or self.logit_bias_state.use_logit_bias[slots_np].any()
        or self.penalties_state.use_penalty[slots_np].any()
    ):
        logits = logits.float()
    return original(self, logits, slots, slots_np, *args, **more)
