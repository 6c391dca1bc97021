"""Triton's random bits in numpy. Interpreted, its ten rounds are most of a sampling test's time."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_LOW = 0xFFFF_FFFF


def philox_32(c0, c1, c2, c3, k0, k1, n_rounds=10):
    """Philox 4x32 (Salmon and others, 2011), with the arguments of Triton's `philox_impl`."""
    assert c0.dtype == tl.uint32
    kind = c0.type
    *words, k0, k1 = (x.handle.data.astype(np.uint64) for x in (c0, c1, c2, c3, k0, k1))
    for _ in range(n_rounds):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [
            (second >> 32) ^ words[1] ^ k0,
            second & _LOW,
            (first >> 32) ^ words[3] ^ k1,
            first & _LOW,
        ]
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    return tuple(tl.tensor(TensorHandle(w.astype(np.uint32), tl.uint32), kind) for w in words)
