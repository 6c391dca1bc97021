"""With no async scheduling, an early stage hears of a step's last token, and of no draft."""

from typing import Any

from vllm.distributed import get_pp_group


def update_states(original: Any, self: Any, scheduler_output: Any) -> Any:
    """A request that comes back to the batch brings all its tokens, which the runner ignores."""
    lacks_drafts = self.speculative_config and not self.use_async_scheduling
    if lacks_drafts and not get_pp_group().is_last_rank:
        for name, tokens in scheduler_output.scheduled_cached_reqs.all_token_ids.items():
            request = self.requests[name]
            request.output_token_ids[:] = tokens[request.num_prompt_tokens :]
    return original(self, scheduler_output)
