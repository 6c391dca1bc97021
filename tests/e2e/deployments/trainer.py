"""One rank of a trainer, with its engine in the same process. The test calls its functions."""

import importlib
import json
import os
import sys
import traceback
from datetime import timedelta
from multiprocessing.connection import Client
from pathlib import Path

import ascend_patches_testbed as testbed
import wrapt

from tests.e2e.operating.processes import record_reached_targets

llm = None
_launched = set()


def start(seed_by_rank=False, warm_up=False, **arguments):
    global llm
    from vllm import LLM

    if seed_by_rank:
        arguments["seed"] = int(os.environ["RANK"])
    if warm_up:
        wrapt.register_post_import_hook(_as_on_a_chip, "ascend_patches.features.step.warm_up")
    llm = LLM(**testbed.engine_arguments(**arguments))


def _as_on_a_chip(warm_up):
    """There the step's kernels serve, and run once while the model loads."""
    import torch

    def run(runner, vocab, device):
        if not warm_up.runtime.is_on_trial:
            warm_up.launch_everything(runner, vocab, torch.float16, device)
            warm_up.call_everything(vocab, torch.float16, device)

    warm_up.run, warm_up.rows.KERNEL_VOCABULARIES = run, range(5000)


def call(method, *args, **kwargs):
    getattr(llm, method)(*args, **kwargs)


def generate(requests):
    """For each prompt and its options, the list of its `n` answers."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    def params(structured_outputs=None, **options):
        grammar = structured_outputs and StructuredOutputsParams(**structured_outputs)
        return SamplingParams(structured_outputs=grammar, **options)

    def plain(rows):
        return [row and {token: each.logprob for token, each in row.items()} for row in rows or ()]

    prompts, options = zip(*requests, strict=True)
    results = llm.generate(prompts, [params(**each) for each in options], use_tqdm=False)
    return [
        [
            {
                "prompt": result.prompt_token_ids,
                "prompt_logprobs": plain(result.prompt_logprobs),
                "ids": list(output.token_ids),
                "text": output.text,
                "logprobs": plain(output.logprobs),
                "finish": output.finish_reason,
                "stop": output.stop_reason,
            }
            for output in result.outputs
        ]
        for result in results
    ]


def load_weights(folder):
    """As trainers do it: through the model's own loader, into the tensors that it has."""
    from safetensors.torch import load_file

    def load(worker):
        runner = worker.model_runner
        worker.get_model().load_weights(load_file(Path(folder, "model.safetensors")).items())
        if runner.speculative_config:  # level 2 discards the drafter's weights too
            drafter = getattr(runner, "drafter", None) or runner.speculator
            drafter.model.load_weights(load_file("eagle/model.safetensors").items())

    llm.collective_rpc(load)


def accepted_drafts():
    name = "vllm:spec_decode_num_accepted_tokens"
    return sum(metric.value for metric in llm.get_metrics() if metric.name == name)


def intact_after_sleep(level):
    """The names of the tensors that are the same afterwards. "Ours" are made by a patch's code."""
    import torch
    from vllm_ascend.device_allocator.camem import CaMemAllocator

    from ascend_patches.device.tensors import penalise

    ones = torch.ones(64, device="npu")
    (weights,) = llm.apply_model(lambda model: model.lm_head.weight)
    tensors = {"outside": ones, "weights": weights}
    for tag in ("weights", "kv_cache"):
        with CaMemAllocator.get_instance().use_memory_pool(tag):
            tensors[f"theirs in {tag}"] = ones + 1
            tensors[f"ours in {tag}"] = penalise(ones, ones, ones > 0, ones, ones, ones)
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    llm.sleep(level)
    llm.wake_up()
    return {name for name, tensor in tensors.items() if tensor.equal(before[name])}


def trainers_logits(folder, sequences):
    """Hugging Face's, after each token."""
    import torch
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(folder).float()
    return [model(torch.tensor([ids])).logits[0].detach().numpy() for ids in sequences]


def embed(prompts):
    return [result.outputs.embedding for result in llm.embed(prompts, use_tqdm=False)]


def launched():
    """The modules of all the kernels that have run."""
    return _launched


def limit_waits_between_stages(seconds):
    from torch.distributed.distributed_c10d import _set_pg_timeout
    from vllm.distributed import get_pp_group

    _set_pg_timeout(timedelta(seconds=seconds), get_pp_group().device_group)


def reseed(torch_seed, numpy_seed, only_rank=None):
    import numpy as np
    import torch

    if only_rank in (None, int(os.environ["RANK"])):
        torch.manual_seed(torch_seed)
        np.random.seed(numpy_seed)


def _note_launch(launch, executor, args, kwargs):
    _launched.add(executor.fn.__module__)
    return launch(*args, **kwargs)


def main():
    testbed.start("910b", sys.argv[1])
    wrapt.wrap_function_wrapper("triton.runtime.interpreter", "GridExecutor.__call__", _note_launch)
    record_reached_targets()
    importlib.import_module(f"{__package__}.faulty_worker")
    with Client(tuple(json.loads(sys.argv[2]))) as test:
        test.send(int(os.environ["RANK"]))
        while True:
            name, args, kwargs = test.recv()
            try:
                test.send(("", globals()[name](*args, **kwargs)))
            except Exception as error:
                traceback.print_exc()
                test.send((repr(error), None))


if __name__ == "__main__":
    main()
