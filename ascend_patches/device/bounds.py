"""Whatever a kernel reads from a table goes through this before it becomes an address.

A wrong table then costs one request a wrong token, and never another request's memory.
"""

import triton
import triton.language as tl


@triton.jit
def clamp(value, least, most):  # type: ignore[no-untyped-def]
    """Triton's own takes no integers."""
    return tl.minimum(tl.maximum(value, least), most)
