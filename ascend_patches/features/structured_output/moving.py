"""Rewrites a schema that moves from xgrammar to guidance."""

import functools
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

from ascend_patches.features.structured_output.schemas import IN_NO_BACK_END, Part, parts

_MORE_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties"}
_STRUCTURE = {
    *("$ref", "allOf", "anyOf", "items", "prefixItems"),
    *("properties", "required", "minProperties", *_MORE_KEYS),
}
_MOST_VISITS = 100_000  # parts can be combined in exponentially many ways


def rewrite(schema: Any) -> None:
    """Guidance gets what it can enforce. The finished answer is checked for the rest."""
    for part in parts(schema):
        for keyword in IN_NO_BACK_END.intersection(part):
            del part[keyword]
        if "oneOf" in part and "anyOf" not in part:
            part["anyOf"] = part.pop("oneOf")
        if "prefixItems" in part and part.get("minItems", 0) <= len(part["prefixItems"]):
            part.setdefault("items", False)
    _close_objects(schema)


def _close_objects(schema: Any) -> None:
    """xgrammar gives an object only the keys that its schema names, and so must guidance.

    Where several parts describe one object, each must allow the names of the others.
    """
    closing: list[tuple[Part, list[str]]] = []
    left, seen, visits = [[schema]], set(), 0
    while left:
        given = left.pop()
        group = _describing_one_value(given, schema)
        if not group or (key := frozenset(map(id, group))) in seen:
            continue
        seen.add(key)
        if (visits := visits + len(group)) > _MOST_VISITS:
            raise ValueError("the schema has too many combinations of parts")
        if len(given) == 1 and (choices := _mere_choices(given[0], schema)):
            left += [[choice] for choice in choices]
            continue
        members = defaultdict[object, list[Any]](list)
        for part in group:
            places = [*part.get("properties", {}).items(), *enumerate(part.get("prefixItems", ()))]
            places += [((k,), part[k]) for k in ("items", "additionalProperties") if k in part]
            for place, member in places:
                members[place].append(member)
        left += members.values()
        names = [name for part in group for name in part.get("properties", ())]
        names += [name for part in group for name in part.get("required", ())]
        if not any(_needs_more_keys(part, len(set(names))) for part in group):
            closing += [(part, names) for part in group if part.get("properties")]
    for part, names in [each for each in closing if _MORE_KEYS.isdisjoint(each[0])]:
        part["additionalProperties"] = False
        for name in names:
            part["properties"].setdefault(name, True)


def _needs_more_keys(part: Part, named: int) -> bool:
    return any(part.get(key, False) is not False for key in _MORE_KEYS) or (
        part.get("minProperties", 0) > named
    )


def _mere_choices(part: Part, schema: Any) -> list[Any]:
    """The branches of a part that says nothing else about an object or an array."""
    used = _STRUCTURE.intersection(part)
    if used == {"$ref"}:
        return [_resolve(part["$ref"], schema)]
    return part["anyOf"] if used == {"anyOf"} else []


def _describing_one_value(given: list[Any], schema: Any) -> list[Part]:
    found, left = dict[int, Part](), given[::-1]
    while left:
        if isinstance(part := left.pop(), dict) and id(part) not in found:
            found[id(part)] = part
            inner = [_resolve(part["$ref"], schema)] if "$ref" in part else []
            left += [*inner, *part.get("allOf", ()), *part.get("anyOf", ())][::-1]
    return list(found.values())


def _resolve(reference: str, schema: Any) -> Any:
    """A reference that is no pointer, such as an anchor, gives the whole schema."""
    steps = unquote(reference).partition("#")[2].split("/")[1:]
    return functools.reduce(
        lambda at, step: at[int(step) if isinstance(at, list) else step],
        (step.replace("~1", "/").replace("~0", "~") for step in steps),
        schema,
    )
