"""Reads a log of any length in blocks, and takes apart what was put before each line."""

import fileinput
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, cast

from ascend_patches.core.files import MAX_BYTES
from ascend_patches.errors import LimitError, PatchError, summarise

BLOCK = 1 << 16
# More than any error's text, so a line that is cut between two blocks loses none.
_OVERLAP = 512
# As a terminal gets them, and as JSON, syslog, `cat -v` and a browser show them.
_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1b|#033|\^\[|␛)\[[0-9;?]{0,24}[A-Za-z]")
_JSON_KEYS = ("log", "message", "msg", "MESSAGE", "line", "textPayload", "exc_info", "exception")
# The end of a block may cut a string short.
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*(?:"|\\?\Z)'
_JSON_TEXT = re.compile(rf"({_STRING})(?: *(:) *({_STRING})?)?|\n")
_JSON_MARKS = re.compile(r"\s*[\[{][][{}:,\s\d.+Eaeflnrstu-]*")  # with true, false and null
# Who wrote the line: a pod, a Compose service, a process of vLLM or Ray, a rank.
_WRITER = re.compile(
    r"(\[pod/[^\]]{1,200}\]|^[\w.-]{1,80} +\||\([\w.-]{1,60} pid=\d+[^()]{0,40}\)|\[rank\d+\]):? ?"
)
_RECORD = re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL) +\d\d-\d\d [\d:.]+ \[[^\]]{1,120}\] ?")
_PREFIX_ROOM = 400


class Line(NamedTuple):
    writer: str
    level: str  # vLLM's own, or empty
    text: str


def blocks(name: str) -> Iterator[str]:
    """Whole lines, unless one is longer than a block. `-` is standard input.

    As for `grep -n`, only a line feed ends a line. A carriage return divides one.
    """
    try:
        with _open(name) as file:
            file.reconfigure(encoding="utf-8-sig", errors="replace", newline="\n")
            pieces = iter(lambda: file.read(BLOCK) + file.readline(BLOCK), "")
            first = next(pieces, "")
            if {"\0", "\ufffd"} <= set(first.lstrip("\0")[:2048]):
                raise PatchError(
                    f"{name} is not UTF-8 text. Pipe it through `zcat`, `iconv -f UTF-16` or the "
                    "like, into `ascend-patches diagnose -`."
                )
            read = _of_document if _is_one_document(first) else _overlapping
            for block in read(itertools.chain([first], pieces)):
                if block:
                    yield block.replace("\xa0", " ")  # as copied from a web page or a chat
    except (OSError, EOFError, zlib.error) as error:
        raise PatchError(
            f"cannot read {name} ({summarise(error)}). Give a server's log file, or pipe the log "
            "into `ascend-patches diagnose -`."
        ) from None


def _open(name: str) -> io.TextIOWrapper:
    if name == "-":
        return open(sys.stdin.fileno(), closefd=False)
    return cast(io.TextIOWrapper, fileinput.hook_compressed(name, "r"))


def _overlapping(pieces: Iterable[str]) -> Iterator[str]:
    carried = ""
    for piece in pieces:
        yield carried + piece
        carried = re.split("[\r\n]", piece[-_OVERLAP:])[-1]


def _is_one_document(start: str) -> bool:
    """A log of JSON lines is not, since plain lines may follow."""
    marks = re.sub(_STRING, "", start)
    return bool(_JSON_MARKS.fullmatch(marks)) and not re.match(r"\{.*\}\s*\n\{", marks)


def _of_document(pieces: Iterable[str]) -> Iterator[str]:
    """Make each text in a JSON document of any length a record, on the line where it stands."""
    carried = ""
    for piece in pieces:
        text = carried + piece
        *whole, last = [None, *_JSON_TEXT.finditer(text)]
        carried = text[last.start() :] if last else ""
        if len(carried) > MAX_BYTES:
            raise LimitError(
                f"a text in this JSON is longer than the limit of {MAX_BYTES >> 20} MiB. Pipe the "
                "plain lines, as from `jq -r`, into `ascend-patches diagnose -`."
            )
        yield "".join(map(_as_record, filter(None, whole)))
    yield "".join(map(_as_record, _JSON_TEXT.finditer(carried)))


def _as_record(found: re.Match[str]) -> str:
    first, colon, value = found.groups()
    if colon:
        return f"{{{found[0]}}}\r" if value and first[1:-1] in _JSON_KEYS else ""
    return f'{{"log": {first}}}\r' if first else "\n"


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def lines_of(raw: str) -> Iterator[Line]:
    """One line, or those that a JSON record holds."""
    writer, level = "", ""
    for text in _unwrapped(raw) if raw.startswith("{") else (raw,):
        record = _RECORD.search(text, 0, _PREFIX_ROOM)
        tags = list(_WRITER.finditer(text, 0, record.start() if record else _PREFIX_ROOM))
        writer = " ".join(tag[1] for tag in tags) or writer
        level = record[1] if record else level
        start = record.end() if record else tags[-1].end() if tags else 0
        yield Line(writer, level, text[start:])


def _unwrapped(raw: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        record = json.loads(raw)
        if texts := [record[key] for key in _JSON_KEYS if isinstance(record.get(key), str)]:
            return without_colour("\n".join(texts)).splitlines()
    return [raw]
