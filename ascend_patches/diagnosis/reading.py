"""Reads a log of any length in blocks, and takes apart what was put before each line."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ascend_patches.errors import PatchError, summarise

BLOCK = 1 << 16
# More than any error's text, so a line that is cut between two blocks loses none.
_OVERLAP = 512
_NOT_TEXT = {
    (b"\xff\xfe", b"\xfe\xff"): "is UTF-16, as PowerShell writes. Pipe `iconv -f UTF-16` of it",
    (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\3\4"): (
        "is compressed. Pipe its content, as in `zcat FILE`,"
    ),
}
# As a terminal gets them, and as JSON, syslog, `cat -v` and a browser show them.
_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1b|#033|\^\[|␛)\[[0-9;?]{0,24}[A-Za-z]")
_JSON_KEYS = ("log", "message", "msg", "MESSAGE", "line", "textPayload", "exc_info", "exception")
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
    """Whole lines, unless one is longer than a block. `-` is standard input."""
    try:
        with _open(name) as file:
            for marks, cure in _NOT_TEXT.items():
                if file.peek(8).startswith(marks):
                    raise PatchError(f"{name} {cure} into `ascend-patches diagnose -`.")
            text, carried = io.TextIOWrapper(file, "utf-8-sig", "replace"), ""
            while block := text.read(BLOCK):
                block = carried + block + text.readline(BLOCK)
                carried = "" if block.endswith("\n") else block[-_OVERLAP:].rpartition("\n")[2]
                yield block.replace("\xa0", " ")  # as copied from a web page or a chat
    except (OSError, EOFError, zlib.error) as error:
        raise PatchError(
            f"cannot read {name} ({summarise(error)}). Give a server's log file, or pipe the log "
            "into `ascend-patches diagnose -`."
        ) from None


def _open(name: str) -> io.BufferedReader | gzip.GzipFile:
    if name == "-":
        return open(sys.stdin.fileno(), "rb", closefd=False)
    return gzip.GzipFile(name) if name.endswith(".gz") else open(name, "rb")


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
