"""The testbed's server, whose penalties kernel is wrong on rank N while `fault.N` exists."""

import sys
from pathlib import Path

import wrapt
from ascend_patches_testbed import serve

from tests.e2e.operating.processes import record_reached_targets
from tests.support import sabotage


def is_faulty():
    return Path(f"fault.{sys.modules['torch'].distributed.get_rank()}").exists()


def spoil(logits, launch):
    logits[:, 500] += 1  # a token that the model never says


wrapt.register_post_import_hook(
    lambda _: sabotage.sabotaged(spoil, is_faulty).start(), "ascend_patches.device.launch"
)
record_reached_targets()
serve.main()
