"""What a log says of the machine that wrote it."""

import re
from collections.abc import Iterator, Mapping

_RELEASE = r"v?(\d{1,3}\.\d{1,3}\.\d{1,3}(?:\.?(?:rc|post|dev)\d{1,6}){0,3})"
_LISTED = r"(?:==|-| {1,60})"  # by `pip freeze`, `pip install` and `pip list`
_API_SERVER = re.compile(r"(?:vLLM (?:API )?server|█ +) version ")
# Each: a text that is quick to look for, the fact, and how to read it. A later one on a line wins.
_CLUES = [
    (word, fact, re.compile(pattern))
    for word, fact, pattern in (
        (" (v", "vllm", rf"(?:LLM engine|Launching vLLM) \({_RELEASE}"),
        ("ersion", "vllm", _API_SERVER.pattern + _RELEASE),
        ("ersion", "vllm", rf"vLLM Version *: {_RELEASE}"),
        ("vllm", "vllm", rf"(?<![\w/.-])vllm{_LISTED}{_RELEASE}"),
        ("ersion", "vllm_ascend", rf"vLLM Ascend Version *: {_RELEASE}"),
        ("scend", "vllm_ascend", rf"vllm[-_]ascend(?::|{_LISTED}){_RELEASE}"),
        ("scend", "plugin", r"(plugin ascend is activated|\[vllm-ascend\]|vllm_ascend[/.])"),
        ("cann-", "cann", r"/cann-(\d{1,3}\.\d{1,3}\.\d{1,3})"),
        ("vllm-ascend:", "chip", r"vllm-ascend:[\w.-]{1,40}?-(a3|a5|a6|310p)\b"),
        ("310", "chip", r"(?i)(?:(?:Ascend ?|\| \d+ +)(310P\d?)|/_(310p)/|for (310P) device)"),
        ("910", "chip", r"(?i)(?:Ascend ?|\| \d+ +)(910(?:[BC]\d?|_9[35]\d*))"),
        ("950", "chip", r"(?i)Ascend(950\w{0,12})"),
        ("960", "chip", r"(?i)Ascend(960\w{0,12})"),
        ("(taken for ", "vllm_ascend", rf"vllm-ascend \S{{1,80}} \(taken for {_RELEASE}"),
        ("ascend_patches: ", "vllm", r"ascend_patches: applied .{0,4000} to vLLM " + _RELEASE),
        ("ascend_patches: ", "chip", r"ascend_patches: applied .{0,4000} to vLLM .*? on (\w+)"),
    )
]
_MAX_APPLIED = 1000
_APPLIED = re.compile(r"ascend_patches: applied (.{0,4000}?) to vLLM")
_SWITCH = re.compile(r"ascend_patches: (\w+) is turned (on|off) by")
_STOP = "EngineCore: trigger received signal="
# Most lines of a log name vLLM or Ascend, so a block is searched for rarer texts than those.
TRIGGERS = (
    *(" (v", "ersion", "vllm=", "vllm ", "vllm-0", "ascend=", "ascend ", "ascend:", "ascend-0"),
    *("310P", "310p", "910B", "910C", "nd9", "ND9", "/cann-"),
    *("ascend_patches: ", _STOP),
)


def clues_in(text: str, latest: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """`latest` holds the last value of each fact that the lines before have given."""
    if "ersion" in text and _API_SERVER.search(text):
        yield from (("applied", ""), ("phase", "API server"))
    elif text.startswith("Initializing a V1 LLM engine"):
        # An API server may name its patches before its engine starts.
        if latest.get("phase") != "API server":
            yield "applied", ""
        yield "phase", "engine"
    elif _STOP in text:
        yield "phase", "stopping"
    elif "ascend_patches: " in text:
        yield "applied", _applied_after(text, latest.get("applied", ""))
    for word, fact, pattern in _CLUES:
        if word in text and (match := pattern.search(text)):
            yield fact, match[match.lastindex or 0]


def _applied_after(text: str, applied: str) -> str:
    """The API server, the engine and the workers each name only their own patches."""
    ids = set(applied.split())
    if listed := _APPLIED.search(text):
        ids.update(re.findall(r"(\w+) \(", listed[1]))
    elif switch := _SWITCH.match(text):
        ids = ids | {switch[1]} if switch[2] == "on" else ids - {switch[1]}
    return " ".join(sorted(ids)[:_MAX_APPLIED])
