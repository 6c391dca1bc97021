"""What a patch must know to draw for draft tokens as this release's V2 runner does."""

import functools
import sys

from ascend_patches.harness.runners import holds


def verifies_by_entropy() -> bool:
    """vllm-ascend keeps this rule of acceptance in its own settings."""
    config = getattr(sys.modules.get("vllm_ascend.ascend_config"), "_ASCEND_CONFIG", None)
    rules = getattr(config, "rejection_sampler_config", None)
    return bool(rules and rules.enable_entropy_verify and holds("v2_has_entropy_verify"))


@functools.cache
def noise_arguments() -> dict[str, bool]:
    """For `gumbel_sample`, when the logits are the model's and already have their temperature."""
    flags = ["apply_temperature", *["is_drafting"] * holds("v2_noise_knows_drafts")]
    return dict.fromkeys(flags, False)
