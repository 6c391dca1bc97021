"""Gets our settings to vLLM's remote workers, and says so where they cannot arrive."""

import functools
from collections.abc import Mapping
from types import ModuleType

import wrapt

from ascend_patches.core.runtime import logger


def share_settings(environ: Mapping[str, str], names: list[str]) -> None:
    def declare(envs: ModuleType) -> None:
        # Every Ray executor, on every release, copies the variables in this table.
        for name in names:
            getattr(envs, "environment_variables", {})[name] = functools.partial(environ.get, name)

    def check_exclusions(ray_env: ModuleType) -> None:
        for name in sorted(getattr(ray_env, "RAY_NON_CARRY_OVER_ENV_VARS", set()) & set(names)):
            logger.warning(
                "ascend_patches: %s will not reach Ray's workers, because %s excludes it. "
                "Remove it there, or set it on every node.",
                name,
                ray_env.RAY_NON_CARRY_OVER_ENV_VARS_FILE,
            )

    if names:
        wrapt.register_post_import_hook(declare, "vllm.envs")
        wrapt.register_post_import_hook(check_exclusions, "vllm.ray.ray_env")


def plugin_exclusion(environ: Mapping[str, str]) -> str:
    allowed = environ.get("VLLM_PLUGINS")
    if allowed is None or "ascend_patches" in allowed.split(","):
        return ""
    corrected = ",".join(filter(None, (allowed, "ascend_patches")))
    return (
        "VLLM_PLUGINS leaves ascend_patches out, so `vllm serve` and spawned or remote workers "
        f"run unpatched. Set VLLM_PLUGINS={corrected}."
    )
