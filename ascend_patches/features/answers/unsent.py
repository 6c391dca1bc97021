"""vLLM notes a request before it sends it to the engine, and never forgets one that is not sent."""

import functools
from collections.abc import Callable
from typing import Any

from ascend_patches.features.request_checks.errors import client_error
from ascend_patches.harness.driver import call_with


def forgetting_failures(original: Callable[..., Any]) -> Callable[..., Any]:
    """Every request passes here, and a `wrap` would add 3% to its admission."""

    @functools.wraps(original)
    async def add_request(
        self: Any, request: Any, prompt: Any, parent_req: Any, index: int, queue: Any
    ) -> None:
        try:
            await original(self, request, prompt, parent_req, index, queue)
        except BaseException as error:  # a client that hangs up cancels the task
            if not self.errored:
                # The parent's id also ends the completions of `n` that were sent.
                await call_with(
                    self.abort, request_id=(parent_req or request).request_id, internal=True
                )
            if isinstance(error, OverflowError):
                raise client_error(
                    "An integer of this request, as in vllm_xargs, needs more than 64 bits. "
                    "Send it as a string."
                ) from None
            raise

    return add_request
