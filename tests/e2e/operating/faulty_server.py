"""The testbed's server, with faults that files in its folder turn on.

While `fault.N` exists, rank N's penalties kernel is wrong. While `drift.N` does, that rank takes
more random numbers than the others. With `filter.N` and `words.N`, our torch code for top-p and for
bad words does nothing. With `hang.N`, the self-check stops at its first comparison.
"""

import sys
from pathlib import Path

import wrapt
from ascend_patches_testbed import serve

from tests.e2e.operating.processes import record_reached_targets
from tests.support import sabotage


def is_faulty(kind="fault"):
    return Path(f"{kind}.{sys.modules['torch'].distributed.get_rank()}").exists()


def spoil(logits, launch):
    logits[:, 500] += 1  # a token that the model never says


def drift(before_step, _, args, kwargs):
    if is_faulty("drift"):
        sys.modules["torch"].rand(1)
        sys.modules["numpy"].random.rand()
    return before_step(*args, **kwargs)


def hang(trial, _, args, kwargs):
    if is_faulty("hang"):
        Path("hanging").touch()
        sabotage.never_returns(None, None)
    return trial(*args, **kwargs)


def idle(name, kind):
    def unless_faulty(function, _, args, kwargs):
        return args[0] if is_faulty(kind) else function(*args, **kwargs)

    return lambda module: wrapt.wrap_function_wrapper(module, name, unless_faulty)


wrapt.register_post_import_hook(
    lambda rank: wrapt.wrap_function_wrapper(rank, "before_step", drift),
    "ascend_patches.server.rank",
)
wrapt.register_post_import_hook(
    lambda _: sabotage.sabotaged(spoil, is_faulty).start(), "ascend_patches.device.launch"
)
wrapt.register_post_import_hook(idle("keep_top", "filter"), "ascend_patches.features.filters.ops")
wrapt.register_post_import_hook(idle("apply", "words"), "ascend_patches.features.bad_words.v1_ops")
wrapt.register_post_import_hook(
    lambda trials: wrapt.wrap_function_wrapper(trials, "_trial", hang),
    "ascend_patches.self_check.trials",
)
record_reached_targets()
serve.main()
