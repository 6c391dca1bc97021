"""Imports vLLM once, and forks a server without the patches for each line of its input.

The import takes longer than all else in a server's start, and a crash needs another start.
"""

import gc
import importlib
import json
import os
import sys
from pathlib import Path

from ascend_patches_testbed import serve

from tests.e2e.suite import start_host

pids = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
start_host(*sys.argv[1:], patches=False, folder=Path.cwd())
serve.start = lambda **host: None
gc.disable()
for module in ("serve", "openai", "benchmark.main", "collect_env", "run_batch"):
    importlib.import_module(f"vllm.entrypoints.cli.{module}")
importlib.import_module("vllm.model_executor.models.llama")
gc.freeze()
gc.enable()

for line in sys.stdin:
    log, *arguments = json.loads(line)
    if pid := os.fork():
        os.waitpid(pid, 0)
        continue
    os.setsid()
    output = os.open(log, os.O_WRONLY)
    os.dup2(output, 1)
    os.dup2(output, 2)
    print(os.getpid(), file=pids)
    sys.argv[1:] = arguments
    serve.main()
    sys.exit()
