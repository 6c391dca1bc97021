"""Cases that take requests through vLLM's own validation and back ends, with no model.

A token is a byte, or one of `ADDED`. The model has two end tokens, and no row for the last added.
"""

import functools
import logging
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from ascend_patches.harness.checks import assert_equal
from ascend_patches.harness.replacing import replaced
from ascend_patches.harness.runners import holds

ADDED = ["</s>", "<end>", "<role>"]
EOS, END, ROLE = range(256, 259)
VOCAB = 288


@functools.cache
def tokenizer(spare: int = 0) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # The byte-level alphabet: a printable byte is itself, and the others follow in order.
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    others = (letter for letter in letters if ord(letter) > 255)
    vocab = {chr(byte) if chr(byte) in letters else next(others): byte for byte in range(256)}
    core = Tokenizer(models.BPE(vocab, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*ADDED, *(f"<{number}>" for number in range(spare))])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=ADDED[0])


class _Request(SimpleNamespace):
    """Unlike its base, it can have a weak reference."""


class Server:
    """The parts of a front end and an engine that a grammar passes."""

    def __init__(self, backend: str = "auto", spare_tokens: int = 0) -> None:
        from vllm.config import StructuredOutputsConfig
        from vllm.v1.structured_output import StructuredOutputManager

        drafts = SimpleNamespace(num_speculative_tokens=3)
        self.model = SimpleNamespace(
            skip_tokenizer_init=True,
            is_diffusion=False,
            get_vocab_size=lambda: VOCAB,
            hf_config=SimpleNamespace(model_type=""),
        )
        self.config = StructuredOutputsConfig(backend=backend)
        self.manager = StructuredOutputManager(
            SimpleNamespace(
                # With this executor, a grammar is compiled at once.
                parallel_config=SimpleNamespace(distributed_executor_backend="external_launcher"),
                scheduler_config=SimpleNamespace(max_num_seqs=2),
                model_config=self.model,
                structured_outputs_config=self.config,
                speculative_config=drafts,
                **vars(drafts),
            )
        )
        self.model.skip_tokenizer_init = False
        self.tokenizer = self.manager.tokenizer = tokenizer(spare_tokens)

    def admit(self, grammar: dict[str, Any], **options: Any) -> Any:
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams
        from vllm.v1.structured_output.request import StructuredOutputRequest

        params = SamplingParams(structured_outputs=StructuredOutputsParams(**grammar), **options)
        self._validate(params)
        params.update_from_generation_config({"eos_token_id": [EOS, END]}, EOS)
        request = _Request(
            request_id="0",
            sampling_params=params,
            structured_output_request=StructuredOutputRequest.from_sampling_params(params),
            use_structured_output=True,
            stop_reason=None,
            num_output_placeholders=0,
            spec_token_ids=[],
        )
        self.manager.grammar_init(request)
        return request

    def allowed(self, request: Any, drafts: Iterable[int] = ()) -> list[set[int]]:
        """The tokens that may come next, and after each draft token."""
        drafts = list(drafts)
        rows = self.manager.grammar_bitmask({"0": request}, ["0"], {"0": drafts})[: len(drafts) + 1]
        assert_equal(rows.shape[1] * 32, VOCAB)
        bits = np.unpackbits(rows.view(np.uint8), 1, bitorder="little")
        return [set(np.flatnonzero(row).tolist()) for row in bits]

    def say(self, request: Any, tokens: Iterable[int]) -> bool:
        """Tell whether the masks let the model say all of these."""
        grammar = request.structured_output_request.grammar
        return all(
            token in self.allowed(request)[0] and grammar.accept_tokens("0", [token])
            for token in tokens
        )

    def fitting(self, grammar: dict[str, Any], *texts: str) -> list[str]:
        return [text for text in texts if self.say(self.admit(grammar), [*text.encode(), EOS])]

    def _validate(self, params: Any) -> None:
        from vllm.v1.engine.input_processor import InputProcessor

        if holds("processor_checks_grammars"):
            processor = SimpleNamespace(
                structured_outputs_config=self.config,
                model_config=self.model,
                tokenizer=self.tokenizer,
            )
            InputProcessor._validate_structured_output(processor, params)
        else:
            model = [self.model] if holds("grammar_checks_take_the_model") else []
            params._validate_structured_outputs(*model, self.config, self.tokenizer)


def _ends(backend: str) -> None:
    server = Server(backend)
    request = server.admit({"regex": "[a-z<>]{2,9}"}, stop_token_ids=[ord("z"), VOCAB + 5])
    watched = {EOS, END, ROLE, ord("z")}
    rows = server.allowed(request, b"abc")
    assert_equal([row & watched for row in rows], [set(), set(), *[watched - {ROLE}] * 2])
    assert_equal(server.say(request, [*b"abc", END]), True)


def _stop_as_text(backend: str) -> None:
    server = Server(backend)
    request = server.admit({"regex": "[a-z\\n]{2}\\n"}, stop_token_ids=[*b"\n"])
    assert_equal([10 in row for row in server.allowed(request, b"ab")], [False, False, True])
    assert_equal(server.say(request, b"ab\n"), True)
    assert_equal(request.stop_reason, None)


def _past_the_end(backend: str) -> None:
    server = Server(backend)
    request = server.admit({"choice": ["a"]}, ignore_eos=True)
    server.allowed(request, [ord("a")])
    assert_equal(
        request.structured_output_request.grammar.accept_tokens("0", [*b"a", EOS, 7]), True
    )
    assert_equal(server.say(request, [8, EOS, 9]), True)


def _dead_end(backend: str) -> None:
    """With every logit banned, the sampler gives some token."""
    server = Server(backend)
    request = server.admit({"choice": ["a"]}, allowed_token_ids=[ord("a")])
    assert_equal(server.say(request, b"a"), True)
    server.allowed(request)
    request.structured_output_request.grammar.accept_tokens("0", [0])
    assert_equal("allowed_token_ids" in str(request.stop_reason), True)


def _wrong_draft(backend: str) -> None:
    server = Server(backend)
    request = server.admit({"regex": "ab"})
    assert_equal(request.structured_output_request.grammar.validate_tokens([*b"a", -1]), [*b"a"])
    # vLLM logs each token that xgrammar does not take as an error.
    with replaced(
        logging.getLogger("vllm.v1.structured_output.backend_xgrammar"), "disabled", True
    ):
        assert_equal(server.allowed(request, b"axb")[:2], [{*b"a"}, {*b"b"}])
    assert_equal((request.stop_reason, server.say(request, [*b"ab", EOS])), (None, True))


def refusal(grammar: dict[str, Any]) -> None:
    """It comes from the front end, or the engine hands it to the front end."""
    from ascend_patches.features.request_checks.errors import client_error
    from ascend_patches.features.structured_output.errors import FAILED

    server = Server()
    try:
        request = server.admit(grammar)
    except Exception as error:
        assert_equal(isinstance(error, type(client_error(""))), True)
        # What the engine raises is a ValueError too.
        assert_equal(bool(getattr(server.manager, "backend", None)), False)
    else:
        assert_equal(str(request.stop_reason)[: len(FAILED)], FAILED)


_FIVES: dict[str, Any] = {"json": {"type": "integer", "multipleOf": 5}}
_ONE_RULE: dict[str, Any] = {"grammar": 'root ::= "a"'}


def in_turn(order: int, spare_tokens: int = 0) -> None:
    server = Server(spare_tokens=spare_tokens)
    turns = [(_FIVES, "15", "16"), (_ONE_RULE, "a", "b")]
    for grammar, right, wrong in turns[::order] * 2:
        assert_equal(server.fitting(grammar, right, wrong), [right])


def enforced(grammar: dict[str, Any], right: str, wrong: str, backend: str = "auto") -> None:
    assert_equal(Server(backend).fitting(grammar, right, wrong), [right])


Cases = dict[str, Callable[[], None]]
HOLDS: Cases = {
    f"{name}, with {backend}": partial(case, backend)
    for backend in ("xgrammar", "guidance")
    for name, case in {
        "several end tokens": _ends,
        "a stop id that the text must end with": _stop_as_text,
        "ignore_eos": _past_the_end,
        "allowed ids that leave no token": _dead_end,
        "a wrong draft token": _wrong_draft,
    }.items()
}
ERRORS: Cases = {
    "a rule that is defined twice": partial(refusal, {"grammar": 'root ::= "a"\nroot ::= "b"'}),
    "an empty schema": partial(refusal, {"json": ""}),
    "json_object is false": partial(refusal, {"json_object": False}),
    "a malformed structural tag": partial(refusal, {"structural_tag": "{}"}),
}
BACKENDS: Cases = {
    "a schema for guidance comes first": partial(in_turn, 1),
    "a grammar for xgrammar comes first": partial(in_turn, -1),
    "a pattern with a length": partial(
        enforced, {"json": {"type": "string", "pattern": "^a+$", "maxLength": 2}}, '"aa"', '"aaa"'
    ),
    "a limit with no type": partial(enforced, {"json": {"minimum": 5}}, "7", "3"),
    "a choice of two lines": partial(enforced, {"choice": ["a\nb"]}, "a\nb", "ab", "xgrammar"),
    "a NUL in a pattern": partial(
        enforced, {"json": {"type": "string", "pattern": "^ab\0?c$"}}, '"abc"', '"ab"'
    ),
}
