"""A built-in patch that gives way to a site's never does so in silence."""

import re

import pytest

from tests.support.world import patch, target

ON_0_23 = ("--vllm", "0.23.0", "--vllm-ascend", "0.23.0", "--device", "910b")
ITS_TARGET = target(
    "MinTokensLogitsProcessor.apply_with_spec_decode",
    module="vllm.v1.sample.logits_processor.builtin",
)


@pytest.mark.parametrize("entry", [patch(id="min_tokens"), patch(ITS_TARGET)], ids=["id", "target"])
def test_status_and_the_log_say_so(bare, entry):
    bare.declare(entry)
    (warning,) = bare.json("status", *ON_0_23)["warnings"]
    assert re.match(
        "the built-in patch min_tokens is left out|min_tokens is skipped: mine", warning
    )
    assert bare.logged() == [f"ascend_patches: {warning}"]


def test_a_start_says_so_and_the_sites_patch_still_serves(world):
    world.declare(patch(id="min_tokens"))
    world.set(ASCEND_PATCH_MIN_TOKENS="1")
    world.start()
    (warning,) = world.logged()
    assert (world.scores().scale(5), str(world.registry) in warning) == (15, True)
