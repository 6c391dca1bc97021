"""Hides the deployment from the trials, so that a start tries what `verify` tries."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ascend_patches.harness.replacing import replaced

_HOLDERS_OF_GROUPS = ("vllm.distributed.parallel_state", "vllm_ascend.distributed.parallel_state")
# With one of these, vllm-ascend's samplers need what only a runner prepares, or are not exact.
_SETTINGS = ("enable_reduce_sample", "enable_async_exponential")
_DRAFT_SETTINGS = ("enable_block_verify", "enable_entropy_verify")


@contextmanager
def as_a_lone_rank() -> Iterator[None]:
    """Ranks try different things, as their saved trials differ. So a collective would hang.

    With no group to call, such a trial ends with an error instead.
    """
    modules = [sys.modules[name] for name in _HOLDERS_OF_GROUPS if name in sys.modules]
    config = getattr(sys.modules.get("vllm_ascend.ascend_config"), "_ASCEND_CONFIG", None)
    of_drafts = getattr(config, "rejection_sampler_config", None)
    with ExitStack() as stack:
        for module in modules:
            for name, value in list(vars(module).items()):
                if "rank_in_group" in getattr(value, "__dict__", ()):
                    stack.enter_context(replaced(module, name, None))
        for owner, names in ((config, _SETTINGS), (of_drafts, _DRAFT_SETTINGS)):
            for name in names:
                if getattr(owner, name, False):
                    stack.enter_context(replaced(owner, name, False))
        yield
