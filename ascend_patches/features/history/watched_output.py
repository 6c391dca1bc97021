"""A request's output list that notices edits, so that a step need not compare it whole."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex

_set_item: Callable[..., None] = list.__setitem__


def _editing_anywhere(method: Callable[..., Any]) -> Callable[..., Any]:
    def edit(self: "WatchedOutput", *args: Any, **kwargs: Any) -> Any:
        self.unread_from(0)
        return method(self, *args, **kwargs)

    return edit


class WatchedOutput(list[int]):
    """`summary` is what a reader made of the first `read` tokens, and goes if one of them changes.

    Appending is left to `list`, at full speed.
    """

    __slots__ = ("__dict__", "penalised", "prompt", "prompt_length", "read", "summary")

    def __init__(self, tokens: Iterable[int], prompt: Sequence[int], penalised: bool) -> None:
        super().__init__(tokens)
        self.prompt, self.prompt_length, self.penalised = prompt, len(prompt), penalised
        self.read = 0
        self.summary: Any = None

    def is_for(self, prompt: Sequence[int], penalised: bool) -> bool:
        """A streaming request comes back with another prompt, or with more of the same one."""
        same = prompt is self.prompt and len(prompt) == self.prompt_length
        return same and penalised == self.penalised

    def unread_from(self, index: int) -> None:
        if index < self.read:
            # Placeholders were passed over; a real token that changes voids the summary.
            if max(self[index : self.read]) >= 0:
                self.summary = None
            self.read = index

    def _first_touched(self, key: SupportsIndex | slice) -> int:
        touched = range(len(self))[key]
        if isinstance(touched, int):
            return touched
        return touched.start if touched.step > 0 else 0

    def __setitem__(self, key: SupportsIndex | slice, value: Any) -> None:
        # Async scheduling comes here for every request at every step, to fill in an unread tail.
        if type(key) is not slice or key.step or (key.start or 0) < self.read:
            self.unread_from(self._first_touched(key))
        _set_item(self, key, value)

    def __delitem__(self, key: SupportsIndex | slice) -> None:
        self.unread_from(self._first_touched(key))
        super().__delitem__(key)

    def pop(self, index: SupportsIndex = -1) -> int:
        self.unread_from(self._first_touched(index))
        return super().pop(index)

    clear = _editing_anywhere(list.clear)
    insert = _editing_anywhere(list.insert)
    remove = _editing_anywhere(list.remove)
    reverse = _editing_anywhere(list.reverse)
    sort = _editing_anywhere(list.sort)
    __imul__ = _editing_anywhere(list.__imul__)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, (list(self),)
