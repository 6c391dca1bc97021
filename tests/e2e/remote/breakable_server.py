"""The testbed's server, which files in its folder change while it runs.

`broken` names one of `BREAKS`. While `noisy` exists, logits are as on a real chip: near 20, close
together, moved a little by each batch, and rounded to bfloat16, so that many tie.
"""

import sys
from pathlib import Path

import wrapt
from ascend_patches_testbed import serve

from tests.e2e.operating.processes import record_reached_targets
from tests.e2e.remote.breaks import BREAKS

BROKEN, NOISY = Path("broken"), Path("noisy")
NOISE = 0.04


def with_a_break(create, _, args, kwargs):
    if BROKEN.exists():
        BREAKS[BROKEN.read_text()](args[0])
    return create(*args, **kwargs)


def with_noise(compute, _, args, kwargs):
    logits = compute(*args, **kwargs)
    if logits is None or not NOISY.exists():
        return logits
    exact = logits.float()
    close = 18 + exact * 0.7 + 0.4 * (exact * 1000).sin()
    noise = sys.modules["numpy"].random.default_rng().normal(0, NOISE, exact.shape)
    return (close + exact.new_tensor(noise)).bfloat16().to(logits.dtype)


def wrap(module, name, wrapper):
    wrapt.register_post_import_hook(
        lambda loaded: wrapt.wrap_function_wrapper(loaded, name, wrapper), module
    )


wrap(
    "vllm.entrypoints.openai.completion.serving",
    "OpenAIServingCompletion.create_completion",
    with_a_break,
)
wrap("vllm.model_executor.models.llama", "LlamaForCausalLM.compute_logits", with_noise)
record_reached_targets()
serve.main()
