"""The package's exceptions, and help for wording them."""

import difflib
from collections.abc import Iterable


class PatchError(RuntimeError):
    """Bad input, or a patch that cannot apply. The message gives the cause and the cure."""


class LimitError(PatchError):
    """Input past a stated limit."""


class LoadError(PatchError):
    """A patch's own code does not load."""


class KernelError(PatchError):
    """A kernel did not start, and so changed nothing."""


def suggest(typed: str, known: Iterable[str]) -> str:
    """Name the known word that is nearest to a mistyped one, and list them if they are few."""
    by_lower = {name.lower(): name for name in known}
    listed = f"Use one of: {', '.join(by_lower.values())}."
    # A lower cutoff would answer "None" with "on", and "npu" with "cpu".
    for nearest in difflib.get_close_matches(typed.lower(), by_lower, n=1, cutoff=0.75):
        return f"Did you mean {by_lower[nearest]}?" + f" {listed}" * (len(by_lower) <= 12)
    return listed


def summarise(error: BaseException) -> str:
    """Fit someone else's exception on one line. Compilers put the cause last."""
    # It may quote a user's text, which must not drive the terminal that shows the log.
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(error).split()))
    if len(text) > 400:
        text = f"{text[:100]} ... {text[-300:]}"
    return f"{type(error).__name__}: {text}"
