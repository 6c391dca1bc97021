"""Finds the parts of a JSON schema that xgrammar takes without an error, and does not enforce."""

from collections.abc import Iterator
from typing import Any

_LENGTHS = {"minLength", "maxLength"}
_PATTERNS = {"pattern", "format"}
_LIMITS = {
    *_LENGTHS,
    *_PATTERNS,
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "minProperties", "maxProperties", "required"),
}
# xgrammar reads nothing that stands beside one of these.
_READ_ALONE = {"$ref", "allOf", "anyOf", "oneOf", "enum"}
_NAMED_SCHEMAS = {"properties", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"}


def is_beyond_xgrammar(schema: Any) -> bool:
    return any(map(_is_ignored, _parts(schema)))


def _is_ignored(part: dict[str, Any]) -> bool:
    if isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1:
        return True
    if _LIMITS.isdisjoint(part):
        return False
    has_one_type = isinstance(part.get("type"), str) or "properties" in part or "items" in part
    required, properties = part.get("required"), part.get("properties")
    described = properties if isinstance(properties, dict) else {}
    return (
        not has_one_type
        or not _READ_ALONE.isdisjoint(part)
        or not (_LENGTHS.isdisjoint(part) or _PATTERNS.isdisjoint(part))
        or (isinstance(required, list) and not described.keys() >= set(map(str, required)))
    )


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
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
