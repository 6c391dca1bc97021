"""Clients send the same grammar again and again. vLLM keeps only what xgrammar has compiled."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from ascend_patches.patching import kept

_MOST_GRAMMARS = 64


class _Notes:
    """A dictionary for each of the grammars that came last. It is empty for a new one."""

    def __init__(self) -> None:
        self.on: Callable[..., dict[str, Any]] = functools.lru_cache(_MOST_GRAMMARS)(lambda *_: {})


def with_a_cache(original: Callable[..., Any]) -> Callable[..., Any]:
    """Guidance's compiler. Or a schema that moves there would take twice as long to admit.

    Not a `wrap`, which would log and count a client's bad grammar as an error of the patch.
    """

    @functools.wraps(original)
    def compile_grammar(self: Any, request_type: Any, grammar_spec: str, **more: Any) -> Any:
        """Later releases pass the stop ids to every back end. This one does not read them."""
        notes = kept.of(self, _Notes).on(request_type, grammar_spec)
        if not notes:  # a grammar that comes only once is worth neither a copy nor the memory
            notes["seen"] = True
            return original(self, request_type, grammar_spec, **more)
        if "unused" not in notes:
            notes["unused"] = original(self, request_type, grammar_spec, **more)
        grammar = copy.copy(notes["unused"])
        grammar.ll_matcher = grammar.ll_matcher.deep_copy()
        return grammar

    return compile_grammar


def validated_once(original: Callable[[Any], None]) -> Callable[[Any], None]:
    """xgrammar's validator. A grammar that it refuses is tried anew each time."""
    passed = _Notes()

    @functools.wraps(original)
    def validate_xgrammar_grammar(sampling_params: Any) -> None:
        options = sampling_params.structured_outputs
        # The validator turns choices and Lark into EBNF.
        if notes := passed.on(repr(options)):
            options.choice, options.grammar = notes["choice"], notes["grammar"]
            return
        original(sampling_params)
        if options is not None:
            notes.update(choice=options.choice, grammar=options.grammar)

    return validate_xgrammar_grammar
