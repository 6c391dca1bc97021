"""Gathers a log's errors, each from the lines of one process, in bounded memory."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ascend_patches.diagnosis import clues
from ascend_patches.diagnosis.patterns import Patterns
from ascend_patches.diagnosis.reading import Line, lines_of, without_colour

MAX_ERRORS = 100
_MAX_WRITERS = 4096
_MAX_VALUES = 10
_MAX_FUNCTIONS = 200
_EXCERPT = 300
# How far an error's own text, such as CANN's, may run on after its first line.
_MESSAGE_LINES = 40
_FRAME = re.compile(r'File "+([^"]{1,400})"+, line \d+,? in ([\w<>.]{1,100})')
_EXCEPTION = re.compile(
    r"(?<![^\s\"|,;])(?<!raise )(?:\w+\.){0,8}\w{0,60}"
    r"(?:(?:Error|Exception):(?!\S)|\w(?:Error|Exception)\s*$)"
)
_ANY_CLASS = re.compile(r"(?:\w+\.){0,8}[A-Z][a-z]\w*(?:: |:?$)")
_NUMBERED = re.compile(r"\b\w*\d\w*")
_STOPPED = ("KeyboardInterrupt", "SystemExit")
_FATAL = re.compile(r"Fatal Python error|Segmentation fault|Worker proc \S+ died unexpectedly")
_CHAINED = ("During handling of the above", "The above exception was the direct cause")
# What the other processes say when a worker has failed.
_ECHO = re.compile(
    r"EngineDeadError|EngineGenerateError|CancelledError|Worker failed with error|died unexpectedly"
    r"|Engine core initialization failed|WorkerProc initialization failed|RuntimeError: cancelled"
)
# These hold what users sent, which may itself quote an error or a version.
_OF_A_USER = re.compile(r"Received request |Generated response |Request \S+ details: ")
# A healthy server logs this as an ERROR. It is about an optional package for GPUs.
_HARMLESS = "Failed to import Triton kernels"
# The API server logs a traceback for some bad requests, though it has told the client the cause.
_HANDLER = re.compile(r"run_asgi|\w+_stream_generator|create_(?:chat_)?completion")
_CLIENTS_FAULT = re.compile(
    r"[\w.]*(?:Value|Type|Overflow|Template|VLLM(?:Validation|NotFound|Client|Unproc\w+))Error\b"
)
# A request that failed may have no traceback. A streamed one has no such status either.
_STATUS = re.compile(r'"([A-Z]+ \S{1,200}) HTTP/[\d.]+" (\d{3})')
_FAILED = "failed with an internal error during generation"
# With async scheduling, vLLM runs the next step on a placeholder before it looks at the sampler's
# error, and logs only the error of that step.
_SECOND_ERROR = {"step_with_batch_queue", "embed_input_ids"}
_TRIGGERS = (
    *("ERROR", "Error", "Exception", "Traceback (", 'File "', '" 50'),
    *("Fatal P", "Segmentation f", "died un"),
)


@dataclass
class Error:
    """One error, with all its repeats."""

    line: int
    facts: dict[str, str]  # the last that the log gave before it
    message: str = ""
    place: str = ""  # the innermost frame
    evidence: str = ""  # the line that a patch's pattern matched, if it is another
    patches: tuple[str, ...] = ()
    # The log has no traceback that could confirm these patches.
    is_unconfirmed: bool = False
    is_echo: bool = False
    hides_another: bool = False
    count: int = 1


@dataclass
class _Open:
    """An error whose lines are still coming."""

    error: Error
    is_warning: bool
    # Each of the registry's texts that was seen, with its line.
    texts: dict[str, str] = field(default_factory=dict)
    functions: set[str] = field(default_factory=set)  # of its frames
    is_raised: bool = False
    last_raised: str = ""  # of a chain of exceptions
    failure: str = ""  # the line that says that a request failed, if that began this error
    has_status: bool = False
    lines_left: int = _MESSAGE_LINES


class Scan:
    def __init__(self, patterns: Patterns) -> None:
        self.lines = 0
        # Every value of each fact, in the order in which they came.
        self.facts: dict[str, list[str]] = {}
        self.own_messages: list[str] = []
        self.left_out = 0
        self.refused = 0
        self._patterns = patterns
        self._latest: dict[str, str] = {}
        self._open: dict[str, _Open] = {}
        self._errors: dict[object, Error] = {}
        # The first and the last ERROR line with no exception.
        self._strays: list[Error] = []

    def read(self, blocks: Iterable[str]) -> list[Error]:
        wanted = {*_TRIGGERS, *clues.TRIGGERS, *self._patterns.triggers}
        triggers = [text for text in wanted if not any(x in text for x in wanted - {text})]
        was_wanted, is_cut = False, False
        for block in blocks:
            start = self.lines
            is_wanted = any(trigger in block for trigger in triggers)
            # The block after may hold the rest of an error.
            if is_wanted or (was_wanted and self._open):
                for raw in without_colour(block).removesuffix("\n").split("\n"):
                    self.lines += 1
                    for part in raw.rstrip("\r").split("\r"):
                        for line in lines_of(part):
                            self._take(line)
            else:
                self._close_all()
            self.lines = start + block.count("\n")
            was_wanted, is_cut = is_wanted, not block.endswith("\n")
        self.lines += is_cut
        self._close_all()
        errors = sorted(self._errors.values(), key=lambda error: error.line) or self._strays[:1]
        causes = [error for error in errors if not error.is_echo]
        named = {patch for error in causes for patch in error.patches}
        quoted = [error.message.partition(": ")[2][:80] for error in causes if error.place]

        def is_news(echo: Error) -> bool:
            is_known = named.intersection(echo.patches) or any(
                x and x in echo.message for x in quoted
            )
            return not causes or bool(echo.patches and not is_known)

        return [error for error in errors if not error.is_echo or is_news(error)]

    def _take(self, line: Line) -> None:
        if _OF_A_USER.search(line.text) or line.text.startswith(_HARMLESS):
            return
        for fact, value in clues.clues_in(line.text, self._latest):
            self._latest[fact] = value
            _remember(self.facts.setdefault(fact, []), value)
        status = _STATUS.search(line.text) if " HTTP/" in line.text else None
        if _FAILED in line.text or (status and status[2] in ("500", "502", "503", "504")):
            self._note_failure(line, status)
        elif status or line.level in ("INFO", "DEBUG"):
            current = self._open.get(line.writer)
            if current and (current.is_raised or (current.failure and not current.functions)):
                self._close(line.writer)
        elif line.level and line.text.startswith("ascend_patches: "):
            _remember(self.own_messages, _excerpt(line.text.partition(" ")[2], 2 * _EXCERPT))
        else:
            self._follow(line)

    def _follow(self, line: Line) -> None:
        text = line.text
        frame = _FRAME.search(text) if 'File "' in text else None
        begins = "Traceback (most recent call last)" in text
        current = self._open.get(line.writer)
        raised = "" if frame else _raised(text, current)
        texts = self._patterns.texts_in(text)
        # An error's own text may quote another, but only one that stands alone is followed by one.
        if current and current.is_raised and (begins or (raised and not current.functions)):
            self._close(line.writer)
            current = None
        if current is None or (current.failure and not (current.functions or current.is_raised)):
            if not (begins or frame or raised or self._patterns.messages.intersection(texts)):
                self._note_stray(line)
                return
            if self._strays and self.lines - self._strays[-1].line <= 1:
                self._strays.pop()  # it was only the heading of this error
            current = current or self._begin(line)
        current.texts |= dict.fromkeys(texts, _excerpt(raised or text) if texts else "")
        error = current.error
        if frame or begins or any(mark in text for mark in _CHAINED):
            current.is_raised, current.lines_left = False, _MESSAGE_LINES
        if frame:
            if len(current.functions) < _MAX_FUNCTIONS:
                current.functions.add(frame[2])
            if not error.message:
                error.place = _excerpt(f"{frame[2]} ({'/'.join(frame[1].split('/')[-2:])})")
        elif raised and not current.is_raised:
            current.is_raised, current.lines_left = True, _MESSAGE_LINES
            current.last_raised = _excerpt(raised)
            error.message = error.message or current.last_raised
            if "EngineDeadError" in raised and self._latest.get("phase") != "stopping":
                self._latest["phase"] = "dead"
        current.lines_left -= 1
        if not current.lines_left:
            self._close(line.writer)

    def _note_stray(self, line: Line) -> None:
        if self._latest.get("phase") == "stopping":
            return
        if line.level in ("ERROR", "CRITICAL") and line.text.strip():
            self._strays[1:] = [Error(self.lines, dict(self._latest), _excerpt(line.text))]

    def _note_failure(self, line: Line, status: re.Match[str] | None) -> None:
        """Its cause is a traceback that follows, or else an ERROR line just before."""
        current = self._open.get(line.writer)
        if not (status and current and current.failure and not current.has_status):
            if current:
                self._close(line.writer)
            current = self._begin(line)
            if self._strays and self.lines - self._strays[-1].line <= _MESSAGE_LINES:
                current.error.evidence = self._strays.pop().message
        current.has_status = bool(status)
        current.failure = _excerpt(f"status {status[2]} for {status[1]}" if status else line.text)

    def _begin(self, line: Line) -> _Open:
        if len(self._open) == _MAX_WRITERS:
            self._close(next(iter(self._open)))
        error = Error(self.lines, dict(self._latest))
        self._open[line.writer] = _Open(error, is_warning=line.level == "WARNING")
        return self._open[line.writer]

    def _close_all(self) -> None:
        for writer in list(self._open):
            self._close(writer)

    def _close(self, writer: str) -> None:
        ended = self._open.pop(writer)
        error, matched = ended.error, self._patterns.matching(ended.texts)
        is_answered = any(map(_HANDLER.fullmatch, ended.functions)) and not ended.has_status
        if is_answered and _CLIENTS_FAULT.match(ended.last_raised) and not matched:
            self.refused += 1
            return
        error.is_echo = bool(_ECHO.search(error.message))
        if ended.failure and not error.message:
            error.message = ended.failure
            error.is_echo = error.facts.get("phase") in ("dead", "stopping")
        is_lookup = error.message.startswith("IndexError") and ended.functions >= _SECOND_ERROR
        error.hides_another = error.is_unconfirmed = is_lookup
        # An echo's frames are those of the process that only heard of the error.
        if not (matched or ended.is_warning) and (error.is_echo or not ended.functions):
            matched = self._patterns.begun(ended.texts)
            error.is_unconfirmed = bool(matched)
        if matched:
            evidence = ended.texts[matched[0].message]
            error.message = error.message or evidence
            error.evidence = "" if evidence == error.message else evidence
            error.patches = tuple(dict.fromkeys(pattern.patch_id for pattern in matched))
        elif (
            ended.is_warning
            or error.message.startswith(_STOPPED)
            or (error.is_echo and error.facts.get("phase") == "stopping")
            or not (error.message or error.place)
        ):
            return
        error.message = error.message or "a traceback that ends with no error's name"
        # Ranks and restarts differ in their numbers, and in little else.
        kind = error.patches or (_NUMBERED.sub("", error.message + error.evidence), error.place)
        setting = (error.facts.get(fact) for fact in ("vllm", "vllm_ascend", "applied"))
        key = (kind, error.is_echo, error.is_unconfirmed, *setting)
        if key in self._errors:
            first = self._errors[key]
            first.count, first.line = first.count + 1, min(first.line, error.line)
        # A flood of others must not crowd a known error out.
        elif len(self._errors) < MAX_ERRORS * (2 if error.patches else 1):
            self._errors[key] = error
        else:
            self.left_out += 1


def _raised(text: str, current: _Open | None) -> str:
    """The line from an exception's name on, or nothing."""
    if current and text.startswith("    "):
        return ""  # source code
    if current and current.functions and not current.is_raised and _ANY_CLASS.match(text):
        return text
    start = text[:_EXCERPT]
    found = ("Error" in start or "Exception" in start) and _EXCEPTION.search(text, 0, 2 * _EXCERPT)
    found = found or _FATAL.search(start)
    return text[found.start() :] if found else ""


def _excerpt(text: str, length: int = _EXCERPT) -> str:
    """A log's control characters must not reach the terminal."""
    plain = "".join(c if c.isprintable() else " " for c in text.strip()[: length + 1])
    return plain if len(plain) <= length else f"{plain[:length]}..."


def _remember(values: list[str], value: str) -> None:
    if value and value not in values and len(values) < _MAX_VALUES:
        values.append(value)
