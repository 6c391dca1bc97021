"""`vllm serve` on the mocked chip, on the loopback address.

    python -m ascend_patches_testbed.serve MODEL --chip 910b --port 8000 --tensor-parallel-size 2

Options that are not listed here go to `vllm serve`.
"""

import argparse
import json
import os
import sys

from ascend_patches_testbed import engine_arguments, npu, start

_HOST = "ASCEND_TESTBED_HOST"  # the arguments of `start`, for the processes that vLLM spawns


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--chip", choices=npu.CHIPS, default="910b")
    parser.add_argument("--model-runner", choices=["v1", "v2"], default="v1")
    parser.add_argument("--without-patches", action="store_true")
    parser.add_argument("--additional-config", type=json.loads, default={})
    ours, theirs = parser.parse_known_args()
    host = {"chip": ours.chip, "runner": ours.model_runner, "patches": not ours.without_patches}
    os.environ[_HOST] = json.dumps(host)
    start(**host)

    from vllm.entrypoints.cli.main import main as vllm

    defaults = _as_options(engine_arguments(additional_config=ours.additional_config))
    sys.argv = ["vllm", "serve", ours.model, *defaults, *theirs, "--host", "127.0.0.1"]
    vllm()


def _as_options(arguments: dict[str, object]) -> list[str]:
    options = []
    for name, value in arguments.items():
        options.append(("--no-" if value is False else "--") + name.replace("_", "-"))
        if not isinstance(value, bool):
            options.append(value if isinstance(value, str) else json.dumps(value))
    return options


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    start(**json.loads(os.environ[_HOST]))
