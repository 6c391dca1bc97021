"""`on_host`, with our package loaded as vLLM would load it.

tokens = on_patched_host("910b", sample)
faulty = on_patched_host("910b", sample, without=["v1_top_k_top_p"])
"""

from tests.support.host import on_host

_ENVIRONMENT = {"ASCEND_PATCHES_STRICT": "1"}


def on_patched_host(profile, function, /, *args, without=(), **kwargs):
    env = _ENVIRONMENT | {f"ASCEND_PATCH_{patch.upper()}": "0" for patch in without}
    return on_host(profile, _patched, function, *args, env=env, **kwargs)


def _patched(function, /, *args, **kwargs):
    from ascend_patches.patching.process import manager

    manager.cache_clear()
    manager().start()
    return function(*args, **kwargs)
