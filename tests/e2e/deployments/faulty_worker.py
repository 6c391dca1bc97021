"""Faults that files in the live folder turn on, in any worker that imports this.

While `words.N` exists, our torch code for bad words does nothing on rank N. While `fault.N` does,
that rank's penalties kernel is wrong. `questions.N` grows by a byte at each of the engine's rounds.
"""

import os
import sys
from pathlib import Path

import wrapt

from tests.support import sabotage


def _file(kind):
    rank = sys.modules["torch"].distributed.get_rank()
    return Path(os.environ["ASCEND_PATCHES_LIVE_DIR"], f"{kind}.{rank}")


def _spoil(logits, launch):
    logits[:, 500] += 1  # a token that the model never says


def _unless_faulty(function, _, args, kwargs):
    return args[0] if _file("words").exists() else function(*args, **kwargs)


def _counted(function, _, args, kwargs):
    with _file("questions").open("a") as file:
        file.write(".")
    return function(*args, **kwargs)


def _wrap(module, name, wrapper):
    wrapt.register_post_import_hook(
        lambda loaded: wrapt.wrap_function_wrapper(loaded, name, wrapper), module
    )


_wrap("ascend_patches.features.bad_words.v1_ops", "apply", _unless_faulty)
_wrap("ascend_patches.server.rank", "news", _counted)
wrapt.register_post_import_hook(
    lambda _: sabotage.sabotaged(_spoil, lambda: _file("fault").exists()).start(),
    "ascend_patches.device.launch",
)
