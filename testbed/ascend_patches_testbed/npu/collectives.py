"""HCCL, the chips' collective library, as gloo."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist


def use_gloo() -> None:
    dist.init_process_group = _over_gloo(dist.init_process_group)
    dist.new_group = _over_gloo(dist.new_group)
    is_available = dist.is_backend_available
    dist.is_backend_available = lambda backend: backend == "hccl" or is_available(backend)


def _over_gloo(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def create_over_gloo(*args: Any, **options: Any) -> Any:
        if options.get("backend") == "hccl":
            options.update(backend="gloo", pg_options=None)
        return create(*args, **options)

    return create_over_gloo
