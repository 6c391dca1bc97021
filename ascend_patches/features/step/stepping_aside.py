"""Settings of the whole process under which every step is the release's own."""

import os

from ascend_patches.core.registry import loader
from ascend_patches.patching import process


def is_needed() -> bool:
    return os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0" or _a_site_patches_a_sampler()


def _a_site_patches_a_sampler() -> bool:
    """Our step calls little of the sampler, so it would bypass such a patch in silence."""
    manager = process.manager()
    theirs = {
        patch.id
        for patch in manager.patches
        if patch.source != loader.BUILT_IN
        and any("sample" in target.symbol.module for target in patch.targets)
    }
    return bool(theirs) and any(r.id in theirs and r.state == "applied" for r in manager.snapshot())
