"""A real model's tokenizer, as vLLM loads it. The first use downloads it."""

import functools

BYTE_LEVEL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def byte_level():
    from vllm.tokenizers import get_tokenizer

    return get_tokenizer(BYTE_LEVEL_MODEL)
