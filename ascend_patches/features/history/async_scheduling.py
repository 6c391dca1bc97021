"""Fills in async scheduling's placeholders in vllm-ascend's V1 runner."""

from dataclasses import dataclass
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.patching import kept
from ascend_patches.patching.overrides import also_on_overrides

_PATCH = "v1_async_history"


@dataclass
class _Spent:
    """The runner makes a new list of ids for each copy of the drafts, and never clears one."""

    req_ids: list[str] | None = None
    resumed: int = 0  # while the patch is off, nobody notes which copy is spent


@also_on_overrides
def keep_sampled_tokens(original: Any, self: Any, grammar_output: Any) -> Any:
    output = original(self, grammar_output)
    # Only an async output has the copy that is on its way to the host.
    if hasattr(output, "async_copy_ready_event"):
        copy = (output.sampled_token_ids_cpu, output.async_copy_ready_event)
        self.input_batch.set_async_sampled_token_ids(*copy)
    return output


@also_on_overrides
def fill_outputs(original: Any, self: Any, logits: Any, spec_decode_metadata: Any) -> Any:
    """It goes on after `disable`: only the next step can fill a placeholder in."""
    runtime.count_call(_PATCH)
    self.input_batch.update_async_output_token_ids()
    return original(self, logits, spec_decode_metadata)


@also_on_overrides
def fill_drafts(original: Any, self: Any, logits: Any, spec_decode_metadata: Any) -> Any:
    sampling = self.input_batch.sampling_metadata
    # vLLM leaves the outputs out when no request needs its history.
    if spec_decode_metadata is not None and sampling.output_token_ids:
        copied = _drafts_copied_last_step(self)
        start, on_device = 0, None
        for req_id, drafts, count in zip(
            self.input_batch.req_ids,
            sampling.spec_token_ids or (),
            spec_decode_metadata.num_draft_tokens,
            strict=False,
        ):
            if count and -1 in drafts:
                real = copied.get(req_id, ())
                if len(real) < count:
                    # Always right, but it waits for the forward pass.
                    on_device = on_device or spec_decode_metadata.draft_token_ids.tolist()
                    real = on_device[start : start + count]
                drafts[:] = real[:count]
            start += count
    spent = kept.of(self, _Spent)
    spent.req_ids = getattr(self, "_draft_token_req_ids", None)
    spent.resumed = runtime.resumed[_PATCH]
    return original(self, logits, spec_decode_metadata)


def _drafts_copied_last_step(runner: Any) -> dict[str, list[int]]:
    req_ids = getattr(runner, "_draft_token_req_ids", None)
    spent = kept.of(runner, _Spent)
    may_be_stale = req_ids is spent.req_ids or spent.resumed != runtime.resumed[_PATCH]
    if not runner.use_async_scheduling or req_ids is None or may_be_stale:
        return {}
    drafts, _ = runner._get_draft_token_ids_cpu()
    return dict(zip(req_ids, drafts, strict=False))


def list_outputs(original: Any, self: Any) -> Any:
    """Only listed outputs are filled in, and the runner lists none for custom processors."""
    metadata = original(self)
    if any(not type(p).__module__.startswith("vllm.") for p in self.logitsprocs.all):
        metadata.output_token_ids = self.req_output_token_ids
    return metadata
