"""What a patch keeps on one of vLLM's objects: a record of its own class, which goes with it."""

from collections.abc import Callable
from typing import Any, TypeVar

Record = TypeVar("Record")
_NAME = "_ascend_patches"
_NOTHING: dict[Any, Any] = {}


def find(owner: object, kind: type[Record]) -> Record | None:
    record: Record | None = owner.__dict__.get(_NAME, _NOTHING).get(kind)
    return record


def of(owner: object, kind: Callable[[], Record]) -> Record:
    """Return the owner's record, which is made at its first use."""
    record: Record | None = owner.__dict__.get(_NAME, _NOTHING).get(kind)
    return put(owner, kind()) if record is None else record


def put(owner: object, record: Record) -> Record:
    owner.__dict__.setdefault(_NAME, {})[type(record)] = record
    return record
