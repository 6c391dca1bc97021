"""Gives each grammar to a back end that can follow it, whichever back end served the last one."""

import copy
import functools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from ascend_patches.core import runtime
from ascend_patches.errors import summarise
from ascend_patches.features.request_checks.errors import client_error
from ascend_patches.features.structured_output import moving, schemas
from ascend_patches.features.structured_output.caches import validated_once
from ascend_patches.features.structured_output.errors import (
    FAILED,
    Uncompiled,
    as_grammar,
)
from ascend_patches.patching import kept


@dataclass
class _Backends:
    first: str = ""
    copies: dict[str, Any] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def grammar_init(original: Any, self: Any, request: Any) -> None:
    route(functools.partial(_init_in_its_own_manager, original), self, request)


def _init_in_its_own_manager(original: Any, self: Any, request: Any) -> None:
    """A manager has room for one back end, so each other one lives in a copy of it.

    The copies share the compiling threads. Only the real manager makes masks.
    """
    name, manager = request.sampling_params.structured_outputs._backend, self
    ours = kept.of(self, _Backends)
    if self.backend is None:
        ours.first, ours.copies = name, {}
    if name != ours.first:
        if name not in ours.copies:
            manager = ours.copies[name] = copy.copy(self)
            vars(manager).update(backend=None, backend_name=None)
        manager = ours.copies[name]
    original(manager, request)


def route(original: Any, self: Any, request: Any) -> None:
    """Guidance and outlines cannot read every tokenizer, which shows only as they start."""
    if request.structured_output_request is None:
        return
    options = request.sampling_params.structured_outputs
    name = chosen = options._backend
    state = request.structured_output_request
    # Asking for the key raises if the request has no grammar at all.
    key = state.structured_output_key if name == "xgrammar" and options.json else None
    if key and (moved := _for_guidance(key[1])):
        name, state.structured_output_key = "guidance", (key[0], moved)
        kept.put(state, schemas.Original(key[1]))
    failures = kept.of(self, _Backends).failures
    if name != "xgrammar" and name not in failures:
        options._backend = name
        try:
            original(self, request)
            return
        except Exception as error:
            failures[name] = f"the {name} back end cannot start ({summarise(error)})"
            runtime.logger.warning(
                "ascend_patches: %s. Only grammars that xgrammar takes are served.", failures[name]
            )
    options._backend = "xgrammar"  # even for a refusal: some back end must allocate the masks
    if key:
        state.structured_output_key = key
    original(self, request)
    if chosen != "xgrammar":
        state.grammar = as_grammar(Uncompiled(request, failures[name]))


def allow_mixed_backends(original: Any, initialized_backend: str, request_backend: str) -> None:
    """vllm-ascend would refuse the request here, in the front end and again in the engine."""


@functools.lru_cache(maxsize=256)
def _for_guidance(source: str) -> str | None:
    """The schema that guidance is to serve, if it enforces more of this one than xgrammar."""
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.v1.structured_output.backend_guidance import validate_guidance_grammar

    with suppress(Exception):  # guidance refuses it, or it is no JSON, which the compiler will say
        if schemas.is_beyond_xgrammar(schema := json.loads(source)):
            moving.rewrite(schema)
            options = StructuredOutputsParams(json=json.dumps(schema))
            validate_guidance_grammar(SamplingParams(structured_outputs=options))
            return options.json
    return None


def allocate_for_the_model(original: Any, self: Any, max_num_seqs: int) -> Any:
    """Guidance's mask is as wide as the tokenizer, which may have more tokens than the model."""
    return original(self, max_num_seqs)[:, : _words(self.vocab_size)].contiguous()


def fill_what_fits(original: Any, self: Any, bitmask: torch.Tensor, idx: int) -> None:
    words = _words(self.ll_tokenizer.vocab_size)
    if words <= bitmask.shape[1]:
        original(self, bitmask, idx)
    else:
        original(self, wide := torch.empty(1, words, dtype=torch.int32), 0)
        bitmask[idx] = wide[0, : bitmask.shape[1]]


def _words(tokens: int) -> int:
    return -(-tokens // 32)


def without_nul(original: Callable[[Any], None]) -> Callable[[Any], None]:
    """xgrammar cuts a pattern at a NUL, and crashes the process if nothing is left.

    Not a `wrap`: an error is how vLLM learns to try guidance, and no error of the patch.
    """

    @functools.wraps(original)
    def validate_xgrammar_grammar(sampling_params: Any) -> None:
        if options := sampling_params.structured_outputs:
            source = options.json or options.structural_tag or [options.regex]
            text = source if isinstance(source, str) else json.dumps(source)
            if r"\u0000" in text.replace("\\\\", ""):
                raise client_error(f"{FAILED}holds a NUL, which xgrammar cannot read. Remove it.")
        original(sampling_params)

    return validated_once(validate_xgrammar_grammar)


def choice_as_grammar(original: Any, choice: list[str]) -> str:
    """xgrammar takes these characters only as escapes. All of them lie inside the quotes."""
    return re.sub("[\0\n\r]", lambda found: f"\\u{ord(found[0]):04x}", original(choice))
