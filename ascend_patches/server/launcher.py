"""Under `external_launcher`, each rank runs a whole engine, and every pipeline stage samples.

No engine reaches another's rank. So the ranks compare their tokens through torch's store, from
the audit's thread: no step waits for that, and a rank that takes no part holds up no other.
"""

from collections import deque
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.patching import audit

# How many ranks must draw this rank's tokens, if no engine compares them.
ranks_to_compare = 1
_keys: deque[str] = deque()
_KEYS_KEPT = 256


def is_used(parallel: Any) -> bool:
    return parallel.distributed_executor_backend == "external_launcher"


def size_of_replica(parallel: Any) -> int:
    """With this launcher alone, vLLM's world holds every data-parallel replica."""
    return parallel.world_size // (parallel.data_parallel_size if is_used(parallel) else 1)


def note(parallel: Any) -> None:
    global ranks_to_compare
    ranks_to_compare = size_of_replica(parallel) if is_used(parallel) else 1


def compare(step: int, digest: int) -> None:
    """The first rank to come leaves its digest, and each later one compares its own with that."""
    from torch.distributed import distributed_c10d, get_rank

    store, own = distributed_c10d._get_default_store(), str(digest)
    _keys.append(f"ascend_patches/{get_rank() // ranks_to_compare}/{step}")
    if store.compare_set(_keys[-1], "", own).decode() != own:
        cause = (
            "another rank drew different tokens (between steps, a trainer must leave the "
            "generators of torch and NumPy alike on all ranks of a replica)"
        )
        audit.findings[audit.RANKS, False] = audit.Finding(audit.RANKS, False, cause)
        runtime.count("mismatched", audit.RANKS)
    if len(_keys) > _KEYS_KEPT:
        store.delete_key(_keys.popleft())
