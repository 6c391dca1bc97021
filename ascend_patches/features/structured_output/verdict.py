"""Checks a finished answer against its JSON schema, for the parts that no grammar can enforce.

It runs in the engine, so it fetches no `$ref`, and gives up on a check that takes too long.
"""

import functools
import itertools
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from ascend_patches.core import runtime
from ascend_patches.errors import summarise
from ascend_patches.features.structured_output import schemas

if TYPE_CHECKING:
    from jsonschema import ValidationError
    from jsonschema.protocols import Validator

Judge = Callable[[list[int], Any], str | None]

_MOST_SECONDS = 0.25
_deadline = ContextVar[float]("deadline")
# As floats, 0.3 is no multiple of 0.1.
_parse = functools.partial(json.loads, parse_float=Decimal)


@functools.lru_cache(maxsize=256)
def judge_for(source: str) -> Judge | None:
    """From an answer's tokens and the tokenizer to its fault. None if the grammar is enough."""
    with _or_unchecked():
        if schemas.may_be_broken(schema := _parse(source)):
            from referencing import Registry

            for part in schemas.parts(schema):
                _modernise(part)
            return functools.partial(_fault, _validator_class()(schema, registry=Registry()))
    return None


def _fault(validator: "Validator", tokens: list[int], tokenizer: Any) -> str | None:
    _deadline.set(time.thread_time() + _MOST_SECONDS)
    with _or_unchecked():
        # Not `decode`, which may take the spaces before punctuation out.
        text = tokenizer.convert_tokens_to_string(tokenizer.convert_ids_to_tokens(tokens))
        error: ValidationError
        for error in validator.iter_errors(_parse(text, strict=False)):
            # A key may hold half a surrogate pair, which the engine could not send.
            return (
                f"was not followed: the answer fails `{error.validator or 'false'}` at "
                f"{error.json_path[:200]!a}, which the grammar cannot enforce. Ask again, or take "
                "that keyword out of the schema."
            )
    return None


@contextmanager
def _or_unchecked() -> Iterator[None]:
    """The answer may well be right, so it is served."""
    try:
        yield
    except Exception as error:
        runtime.logger.warning(
            "ascend_patches: an answer is served with no check against its JSON schema (%s).",
            summarise(error),
        )


def _modernise(part: schemas.Part) -> None:
    """Clients write in every draft of JSON Schema, and seldom say in which."""
    part.pop("$schema", None)  # it would bring back the library's own validator
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(part.get(flag), bool) and part.pop(flag) and bound in part:
            part[flag] = part.pop(bound)


def _seconds_left() -> float:
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError("the check takes too long")
    return left


def _matches(pattern: str, text: str) -> bool:
    """The library uses `re`, which has no time limit."""
    import regex

    return regex.search(pattern, text, timeout=_seconds_left()) is not None


@functools.cache
def _validator_class() -> Any:
    from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators

    def reference(*arguments: Any) -> Any:
        _seconds_left()
        return Draft202012Validator.VALIDATORS["$ref"](*arguments)

    def pattern(validator: "Validator", wanted: str, value: Any, part: Any) -> Iterator[Any]:
        if isinstance(value, str) and not _matches(wanted, value):
            yield ValidationError("")

    def by_pattern(validator: "Validator", wanted: Any, value: Any, part: Any) -> Iterator[Any]:
        for each, key in itertools.product(wanted, value if isinstance(value, dict) else ()):
            if _matches(each, key):
                yield from validator.descend(value[key], wanted[each], path=key)

    def additional(validator: "Validator", wanted: Any, value: Any, part: Any) -> Iterator[Any]:
        for key in value.keys() - part.get("properties", ()) if isinstance(value, dict) else ():
            if not any(_matches(each, key) for each in part.get("patternProperties", ())):
                yield from validator.descend(value[key], wanted, path=key)

    keywords = {
        "$ref": reference,
        "$dynamicRef": reference,
        "pattern": pattern,
        "patternProperties": by_pattern,
        "additionalProperties": additional,
        "unevaluatedProperties": None,  # the library matches patterns there too
        "dependencies": Draft7Validator.VALIDATORS["dependencies"],
    }
    return validators.extend(Draft202012Validator, keywords)
