"""A real Ray cluster of one node, with mocked chips, that talks over loopback only.

    python -m ascend_patches_testbed.ray_cluster FOLDER --chip 910b

It writes its address to FOLDER/address, and runs until it is ended. Start a server with that as
RAY_ADDRESS, with `ENVIRONMENT`, and with `--distributed-executor-backend ray`.
"""

import argparse
import importlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

import wrapt

from ascend_patches_testbed import npu, start

ENVIRONMENT = {
    # Despite its name, this acts on Linux too. Without it, Ray listens on every address, and
    # learns its own from a route to a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# Python runs a module of this name at its start, and Ray names its workers' script.
_SITE = """\
import sys

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv[:3]):
    from ascend_patches_testbed import ray_cluster

    ray_cluster.start_worker({host!r}, {modules!r})
"""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a short path, since it holds Unix sockets")
    parser.add_argument("--chip", choices=npu.CHIPS, default="910b")
    parser.add_argument("--model-runner", choices=["v1", "v2"], default="v1")
    parser.add_argument("--chips", type=int, default=2)
    parser.add_argument("--preload", action="append", default=[], help="a module for each worker")
    args = parser.parse_args()
    site = args.folder.resolve() / "site"
    site.mkdir(parents=True)
    host = {"chip": args.chip, "runner": args.model_runner}
    (site / "sitecustomize.py").write_text(_SITE.format(host=host, modules=args.preload))
    os.environ.update(ENVIRONMENT, PYTHONPATH=os.pathsep.join([str(site), *sys.path]))

    import ray
    from ray._private.node import Node

    # With no dashboard and no usage statistics, that process still asks the clouds' metadata
    # services where it runs. vLLM has no need of it.
    Node.start_api_server = lambda *args, **kwargs: None
    cluster = ray.init(
        "local",
        num_cpus=0,
        num_gpus=0,
        resources={"NPU": args.chips, "TPU": 0},  # a search for TPUs may ask Google's service
        object_store_memory=100 << 20,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=str(site.parent),
    )
    (site / "address").write_text(cluster.address_info["gcs_address"])
    (site / "address").rename(site.parent / "address")
    signal.pause()


def start_worker(host: dict[str, Any], modules: list[str]) -> None:
    start(**host)
    for module in modules:
        importlib.import_module(module)
    wrapt.register_post_import_hook(_meet_on_loopback, "vllm.v1.executor.ray_executor_v2")


def _meet_on_loopback(executor: Any) -> None:
    """Later releases open the ranks' store themselves, and torch then shares that one."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    on_loopback = rendezvous.TCPStore

    def open_store(**options: Any) -> Any:
        rendezvous.TCPStore = sys.modules["torch.distributed"].TCPStore
        return on_loopback(**options)

    executor.TCPStore = open_store


if __name__ == "__main__":
    main()
