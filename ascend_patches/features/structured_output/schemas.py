"""Finds the parts of a JSON schema that a back end takes without an error, and does not enforce."""

from collections.abc import Iterator
from typing import Any

Part = dict[str, Any]

_LENGTHS = {"minLength", "maxLength"}
_PATTERNS = {"pattern", "format"}
_LIMITS = {
    *_LENGTHS,
    *_PATTERNS,
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "minProperties", "maxProperties", "required"),
}
# xgrammar reads nothing that stands beside one of these.
_READ_ALONE = {"$ref", "allOf", "anyOf", "oneOf", "enum", "const"}
_SHAPES = {"properties", "additionalProperties", "items", "prefixItems"}
# xgrammar ignores these, and guidance refuses them.
IN_NO_BACK_END = {
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
    *("uniqueItems", "contains", "minContains", "maxContains"),
}
# Each back end follows these only in part, or only in some releases.
_DOUBTFUL = {
    *(_LIMITS - {"required", "format"}),
    *IN_NO_BACK_END,
    *("oneOf", "patternProperties", "propertyNames", "unevaluatedItems"),
}
_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_SCHEMAS = {
    *("items", "prefixItems", "additionalProperties", "propertyNames", "contains"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}


class Original(str):
    """The client's schema, of a request whose grammar is made from a rewritten one."""


def is_beyond_xgrammar(schema: Any) -> bool:
    return any(map(_is_ignored, parts(schema)))


def may_be_broken(schema: Any) -> bool:
    """Tell whether a text that fits the schema's grammar can fail the schema."""
    return any(not _DOUBTFUL.isdisjoint(part) or _is_ignored(part) for part in parts(schema))


def _is_ignored(part: Part) -> bool:
    if isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1:
        return True
    if not _READ_ALONE.isdisjoint(part):
        beside = (_LIMITS | _SHAPES | _READ_ALONE).intersection(part)
        return len(beside) > 1 and beside != {"enum", "const"}  # pydantic may write both
    if _LIMITS.isdisjoint(part):
        return False
    has_one_type = isinstance(part.get("type"), str) or "properties" in part or "items" in part
    required, properties = part.get("required"), part.get("properties")
    described = properties if isinstance(properties, dict) else {}
    return (
        not has_one_type
        or not (_LENGTHS.isdisjoint(part) or _PATTERNS.isdisjoint(part))
        or (isinstance(required, list) and not described.keys() >= set(map(str, required)))
    )


def parts(schema: Any) -> Iterator[Part]:
    """Only real subschemas: a property may be named "pattern", and a `const` may hold anything."""
    left = [schema]
    while left:
        part = left.pop()
        if isinstance(part, list):
            left += part
        elif isinstance(part, dict):
            yield part
            for key, value in part.items():
                if key in _SCHEMAS:
                    left.append(value)
                elif key in _NAMED_SCHEMAS and isinstance(value, dict):
                    left += value.values()
