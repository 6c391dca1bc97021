"""Words the difference between two lists of statements."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from ascend_patches.drift.structure import Statement, digests

_CONTEXT = 1


def difference(before: Sequence[Statement], after: Sequence[Statement]) -> Iterator[str]:
    """Give the lines of a diff. Pinned statements have no text, so those removed are counted."""
    matcher = SequenceMatcher(None, digests(before), digests(after), autojunk=False)
    for number, group in enumerate(matcher.get_grouped_opcodes(_CONTEXT)):
        if number:
            yield "  ..."
        for tag, old_start, old_end, start, end in group:
            removed = () if tag == "equal" else before[old_start:old_end]
            if removed and not removed[0].text:
                yield f"- ({len(removed)} pinned statement{'s' * (len(removed) > 1)})"
            yield from _marked("-", removed)
            yield from _marked(" " if tag == "equal" else "+", after[start:end])


def _marked(mark: str, statements: Sequence[Statement]) -> Iterator[str]:
    return (f"{mark} {line}" for statement in statements for line in statement.text.splitlines())
