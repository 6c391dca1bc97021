"""The kinds of value in a registry file. YAML gives each as text, so `0.30` is never a float."""

from collections.abc import Collection
from typing import Annotated

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import AfterValidator, StringConstraints, ValidateAs

from ascend_patches.errors import suggest

MAX_CLAUSES = 100
BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "on", "y", "t"), True),
    **dict.fromkeys(("0", "false", "no", "off", "n", "f"), False),
}


class Mistake(ValueError):
    """A whole sentence, and the key that it is about. A plain ValueError follows its key's name."""

    def __init__(self, problem: str, *key: str) -> None:
        super().__init__(problem)
        self.key = key


def _present(text: str) -> str:
    if not text:
        raise ValueError("is missing. Add it.")
    return text


def version_range(text: str) -> SpecifierSet:
    """Gates see 0.26.0rc1 as 0.26.0, so `==0.26.0rc1` would match nothing as it stands."""
    try:
        clauses = dict.fromkeys(
            str(c) if c.version.endswith("*") else c.operator + Version(c.version).base_version
            for c in SpecifierSet(text)
        )
        span = SpecifierSet(",".join(clauses))
    except ValueError:
        raise Mistake(f'{text!r} is no version range. Write one like ">=0.23,<0.27".') from None
    if len(clauses) > MAX_CLAUSES:
        raise Mistake(f"a range has more than the limit of {MAX_CLAUSES} clauses. Use fewer.")
    return span


def one_of(known: Collection[str]) -> AfterValidator:
    def check(word: str) -> str:
        if word not in known:
            raise ValueError(f"cannot be {word!r}. {suggest(word, known)}")
        return word

    return AfterValidator(check)


Text = Annotated[str, AfterValidator(lambda text: " ".join(text.split()))]
RequiredText = Annotated[Text, AfterValidator(_present)]
Word = Annotated[Text, AfterValidator(lambda text: text.lower())]
Name = Annotated[str, StringConstraints(strip_whitespace=True)]
Range = Annotated[SpecifierSet, ValidateAs(Text, version_range)]
