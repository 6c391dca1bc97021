"""A real model's logits for the whole step, since the shape of their tail decides the cost.

python -m benchmarks.step_logits    # writes .peers/logits.npz
"""

import functools

import numpy as np
import torch

from ascend_patches.harness.traffic import made_up_logits
from benchmarks.contenders import FOLDER
from benchmarks.traffic import VOCABULARIES, prepared

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILE = "logits.npz"
_QUESTIONS = (
    "Write a short story about a lighthouse keeper.",
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Give me ideas for a weekend trip.",
)
_STEPS = 32


def record() -> None:
    """Keep the logits of each step while the model answers."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    torch.manual_seed(0)
    answers = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).generate(
        **prompts, do_sample=True, temperature=0.7, max_new_tokens=_STEPS,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    FOLDER.mkdir(exist_ok=True)
    logits = torch.cat(answers.logits).bfloat16()
    np.savez_compressed(FOLDER / _FILE, bf16=logits.view(torch.int16).numpy())


@functools.cache
def real(vocab: int, device: torch.device) -> torch.Tensor:
    """The model has 49,152 tokens. More are drawn from each row's lower half, as rare tokens."""
    if vocab not in VOCABULARIES:  # a toy size, for an interpreter that has no bf16
        return made_up_logits(vocab, torch.float16, device)
    recorded = torch.from_numpy(prepared(_FILE, "benchmarks.step_logits")["bf16"])
    logits = recorded.view(torch.bfloat16).to(device)[:, :vocab]
    known = logits.shape[1]
    rare = torch.randint(known // 2, (vocab - known,), generator=torch.Generator().manual_seed(0))
    return torch.cat([logits, logits.sort(1).values[:, rare.to(device)]], 1)


if __name__ == "__main__":
    record()
