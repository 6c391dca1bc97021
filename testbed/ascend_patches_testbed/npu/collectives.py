"""HCCL, the chips' collective library, as gloo."""

import functools
import importlib
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


def use_gloo() -> None:
    dist.init_process_group = _over_gloo(dist.init_process_group)
    dist.new_group = _over_gloo(dist.new_group)
    is_available = dist.is_backend_available
    dist.is_backend_available = lambda backend: backend == "hccl" or is_available(backend)
    dist.all_to_all = _all_to_all
    # Expert parallelism asks for this as it starts, for operators that only large clusters use.
    dist.ProcessGroupGloo.get_hccl_comm_name = lambda group, rank: "gloo"  # type: ignore[attr-defined]
    # The package hides this module behind a function of the same name.
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    rendezvous.TCPStore = _store_on_loopback


def _all_to_all(outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: Any = None) -> None:
    """gloo has only the form that takes one tensor."""
    sent = torch.stack(inputs)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    for output, part in zip(outputs, received, strict=True):
        output.copy_(part)


def _store_on_loopback(*args: Any, **options: Any) -> dist.TCPStore:
    """Left to itself, the store where the ranks meet listens on every address."""
    options.update(
        zip(("host_name", "port", "world_size", "is_master", "timeout"), args, strict=False)
    )
    if options.get("is_master") and options.get("master_listen_fd") is None:
        listener = socket.create_server(("127.0.0.1", options["port"]))
        options.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
    return dist.TCPStore(**options)


def _over_gloo(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def create_over_gloo(*args: Any, **options: Any) -> Any:
        if options.get("backend") == "hccl":
            options.update(backend="gloo", pg_options=None)
        return create(*args, **options)

    return create_over_gloo
