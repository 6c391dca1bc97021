"""The registry's `errors`: literal texts, where `*` is any text on the line and ` && ` is "and"."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ascend_patches.core.registry.records import Patch


@dataclass(frozen=True)
class Pattern:
    patch_id: str
    message: str
    # Texts that the same error must hold too, such as a function of its traceback.
    context: tuple[str, ...]


class Patterns:
    def __init__(self, patches: Iterable[Patch]) -> None:
        split = ((patch.id, error.split(" && ")) for patch in patches for error in patch.errors)
        self._all = [Pattern(patch_id, texts[0], tuple(texts[1:])) for patch_id, texts in split]
        self.messages = {pattern.message for pattern in self._all}
        texts = self.messages.union(*(pattern.context for pattern in self._all))
        self._anchors = [(_anchor(text), text) for text in texts if _anchor(text)]
        # A piece of the log that holds none of these holds no known error.
        self.triggers = {anchor for anchor, text in self._anchors if text in self.messages}

    def texts_in(self, line: str) -> list[str]:
        return [text for anchor, text in self._anchors if anchor in line and _holds(line, text)]

    def matching(self, texts: Collection[str]) -> list[Pattern]:
        return [p for p in self.begun(texts) if all(text in texts for text in p.context)]

    def begun(self, texts: Collection[str]) -> list[Pattern]:
        """Those whose message is there, with or without its context."""
        return [pattern for pattern in self._all if pattern.message in texts]


def _anchor(text: str) -> str:
    return max(text.split("*"), key=len)


def _holds(line: str, text: str) -> bool:
    """A regular expression with several `.*` could take very long on a long line."""
    position = 0
    for piece in text.split("*"):
        position = line.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return True
