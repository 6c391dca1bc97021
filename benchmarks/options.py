"""What the package costs each sampling option, as CPU time on the mocked chip. Not an NPU's time.

    python -m benchmarks.options                      # in an environment with vllm-ascend
    python -m benchmarks.options --only min_tokens bad_words --vocabulary 151936

Two forks of one process take turns, one with the package and one without. The exit status is 1 if
an option takes over 1.2 times the release's time.
"""

import argparse
import ctypes
import gc
import json
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ascend_patches_testbed as testbed
from packaging.version import Version

LIMIT = 1.2
VOCABULARY = 151_936  # of the model that admits; the step's is an argument
REQUESTS, DRAFTS = 64, 3
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc
_BLOCK = 128  # of the prefix cache
_ROUNDS, _LEAST_SECONDS = 7, 0.01
Options = dict[str, Any]
Work = Callable[[], object]


def _ids(count: int) -> list[int]:
    return list(range(10, 10 + count))


def _word(token: int) -> str:
    return f"w{token}"


def _grammar(count: int) -> Any:
    from vllm.sampling_params import StructuredOutputsParams

    return StructuredOutputsParams(choice=[_word(token) for token in _ids(count)])


def _stops(count: int) -> Options:
    return {"min_tokens": 500, "stop_token_ids": _ids(count)}


# Each option at a size: the usual size in a request and in a step, and its arguments.
OPTIONS: dict[str, tuple[int, int, Callable[[int], Options]]] = {
    "none": (1, 1, lambda _: {}),
    "prompt": (2000, 0, lambda size: {"prompt": _ids(size)}),
    "temperature": (1, 1, lambda _: {"temperature": 0.7}),
    "top_k": (20, 20, lambda size: {"temperature": 0.7, "top_k": size}),
    "top_p": (1, 1, lambda _: {"temperature": 0.7, "top_p": 0.9}),
    "min_p": (1, 1, lambda _: {"temperature": 0.7, "min_p": 0.1}),
    "seed": (1, 1, lambda _: {"temperature": 0.7, "seed": 1}),
    "penalties": (
        1,
        200,
        lambda size: {"prompt": _ids(size), "repetition_penalty": 1.1, "presence_penalty": 0.5},
    ),
    "bad_words": (200, 10, lambda size: {"bad_words": [[token, 5] for token in _ids(size)]}),
    "allowed_token_ids": (15_000, 100, lambda size: {"allowed_token_ids": _ids(size)}),
    "logit_bias": (10_000, 100, lambda size: {"logit_bias": dict.fromkeys(_ids(size), 1.0)}),
    "min_tokens": (100, 100, _stops),
    "min_tokens, one grammar": (0, 100, lambda size: _stops(size) | {"grammar": 1}),
    "stop": (4, 0, lambda size: {"stop": [_word(token) for token in _ids(size)]}),
    "structured_outputs": (4, 0, lambda size: {"grammar": size}),
    "logprobs": (2, 2, lambda size: {"logprobs": size}),
    "prompt_logprobs": (2, 0, lambda size: {"prompt_logprobs": size}),
    "logprob_token_ids": (2, 2, lambda size: {"logprob_token_ids": _ids(size)}),
    "n": (4, 0, lambda size: {"temperature": 0.7, "n": size}),
}


def _input_processor(folder: Path) -> Any:
    """Of a model with no weights, whose tokenizer has a word for each id."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig
    from vllm.tokenizers import cached_tokenizer_from_config
    from vllm.v1.engine.input_processor import InputProcessor

    from ascend_patches.harness.driver import call_with

    words = Tokenizer(models.WordLevel({_word(i): i for i in range(VOCABULARY)}, _word(0)))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _word(2)},
        "config": {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": VOCABULARY,
            "max_position_embeddings": 32_768,
            "torch_dtype": "float16",
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config = model = ModelConfig(str(folder), dtype="float16")
    tokenizer = cached_tokenizer_from_config(model_config=model)
    return call_with(InputProcessor, vllm_config=config, tokenizer=tokenizer)


def admission(processor: Any, options: Options) -> Work:
    """From a client's values to the scheduler's request: the front end, the wire and the core."""
    import numpy as np
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.output_processor import OutputProcessor
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    prompt, choices = options.pop("prompt", _ids(200)), options.pop("grammar", 0)
    options["bad_words"] = [" ".join(map(_word, ids)) for ids in options.get("bad_words", ())]
    if "skip_clone" in SamplingParams.__struct_fields__:
        options["skip_clone"] = True  # as the server sets it
    takes_tasks = hasattr(processor, "renderer") and hasattr(SamplingParams, "verify")
    tasks = {"supported_tasks": ("generate",)} if takes_tasks else {}
    as_array = "ndarray" in str(EngineCoreRequest.__annotations__["prompt_token_ids"])
    encoder, decoder = MsgpackEncoder(), MsgpackDecoder(EngineCoreRequest)
    outputs = OutputProcessor(processor.tokenizer, log_stats=True)
    kv_cache_utils.init_none_hash(sha256)
    core = SimpleNamespace(
        vllm_config=processor.vllm_config,
        mm_receiver_cache=None,
        request_block_hasher=kv_cache_utils.get_request_block_hasher(_BLOCK, sha256),
        structured_output_manager=SimpleNamespace(grammar_init=lambda _: None),
    )

    def admit() -> object:
        grammar = _grammar(choices) if choices else None
        params = SamplingParams(max_tokens=1000, structured_outputs=grammar, **options)
        rendered = {"type": "token", "prompt_token_ids": prompt}
        request = processor.process_inputs("0", rendered, params, **tasks)
        if hasattr(request, "external_req_id"):
            request.external_req_id = "0"
        outputs.add_request(request, None)
        outputs.request_states.clear()
        if as_array:
            request.prompt_token_ids = np.array(prompt, np.int32)
        return EngineCore.preprocess_add_request(core, decoder.decode(encoder.encode(request)))

    return admit


def step(options: Options, vocabulary: int, drafts: int) -> Work:
    """The sampler's part of a decode step, in which every request has the option."""
    import torch

    from ascend_patches.harness.request import Request
    from ascend_patches.harness.v1 import V1Driver
    from ascend_patches.harness.v2 import v2_driver

    choices = options.pop("grammar", 0)
    requests = [Request(output=[3, 4], drafts=[5] * drafts, **options) for _ in range(REQUESTS)]
    if choices:
        requests[0].structured_outputs = _grammar(choices)
    driver = (v2_driver if _runner() == "v2" else V1Driver)(requests, vocabulary)
    seeded = torch.Generator().manual_seed(0)
    # In fp32, since a CPU only imitates fp16.
    logits = 3 * torch.randn(driver.step_rows, vocabulary, generator=seeded)
    fresh = torch.empty_like(logits)
    return lambda: driver.step(fresh.copy_(logits))


def _runner() -> Any:
    return "v2" if Version(metadata.version("vllm")) >= Version("0.34") else "v1"


def _serve(connection: Any, patched: bool, processor: Any, vocabulary: int) -> None:
    """Prepare the case that is sent, or time the last one."""
    from ascend_patches.patching.process import manager

    if patched:
        os.environ.update(ASCEND_PATCHES="1", ASCEND_PATCH_SELF_CHECK="0")
        manager.cache_clear()
        manager().start()
    while True:
        try:
            if case := connection.recv():
                name, size, drafts = case
                options = OPTIONS[name][2](size)
                if drafts is None:
                    work = admission(processor, options)
                else:
                    work = step(options, vocabulary, drafts)
                gc.collect()
            calls, began = 0, time.process_time()
            while (spent := time.process_time() - began) < _LEAST_SECONDS:
                work()
                calls += 1
            connection.send(spent / calls)
        except Exception as error:
            connection.send(repr(error)[:80])


def _compare(sides: list[Any], case: tuple[str, int, int | None]) -> tuple[float, str]:
    """The median ratio over the rounds, and a cell of the table. A first round warms both up."""
    rounds = []
    for message in (case, *[None] * _ROUNDS):
        rounds.append([side.send(message) or side.recv() for side in sides])
        theirs, ours = rounds[-1]
        if isinstance(theirs, str):
            return 0, "the release fails"
        if isinstance(ours, str):
            return float("inf"), f"**fails**: {ours}"
        if len(rounds) > 2 and all(ours < 0.6 * theirs for theirs, ours in rounds[1:]):
            break  # no noise is that large, and a sort of every row is slow
    ratio = statistics.median(ours / theirs for theirs, ours in rounds[1:])
    released = statistics.median(theirs for theirs, _ in rounds[1:])
    mark = "**" * (ratio > LIMIT)
    return ratio, f"{mark}{ratio:.2f}x{mark} of {released * 1e3:.2f} ms"


def _rows(names: list[str]) -> Iterator[tuple[str, str, list[tuple[str, int, int | None]]]]:
    for name in names:
        in_request, in_step, _ = OPTIONS[name]
        for part, usual, drafts in (
            ("admission", in_request, None),
            ("step", in_step, 0),
            ("step with draft tokens", in_step, DRAFTS),
        ):
            sizes = [usual, 10 * usual] if usual > 1 else [usual]
            # With draft tokens the V1 runner has neither of these, so there is no time to compare.
            if usual and not (drafts and _runner() == "v1" and name in ("min_p", "logit_bias")):
                yield name, part, [(name, size, drafts) for size in sizes]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=OPTIONS, default=list(OPTIONS), metavar="NAME")
    parser.add_argument("--vocabulary", type=int, default=32_000, help="of the step")
    args = parser.parse_args()
    # The other chips launch kernels, and the mock's time for one says nothing.
    testbed.start("310p", _runner(), patches=False)
    os.environ["ASCEND_PATCHES"] = "0"
    from ascend_patches.harness import worker

    logging.disable(logging.WARNING)
    worker.start()
    sides, worst = [], 0.0
    with tempfile.TemporaryDirectory() as folder:
        processor = _input_processor(Path(folder))
    gc.freeze()
    # Or the time of a large tensor is that of its page faults, in one fork and not in the other.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    for patched in (False, True):
        ours, theirs = multiprocessing.Pipe()
        settings = (theirs, patched, processor, args.vocabulary)
        multiprocessing.get_context("fork").Process(
            target=_serve, args=settings, daemon=True
        ).start()
        sides.append(ours)
    print("| Option | Part | Size | At that size | At ten times |\n| --- | --- | --- | --- | --- |")
    for name, part, cases in _rows(args.only):
        ratios, cells = zip(*(_compare(sides, case) for case in cases), strict=True)
        worst, size = max(worst, *ratios), f"{cases[0][1]:,}" if len(cases) > 1 else "-"
        print(f"| {name} | {part} | {size} | {cells[0]} | {(*cells, '-')[1]} |", flush=True)
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    main()
