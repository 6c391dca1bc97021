"""What a log says of the machine that wrote it."""

import re
from collections.abc import Iterator

_RELEASE = r"v?(\d{1,3}\.\d{1,3}\.\d{1,3}(?:\.?(?:rc|post|dev)\d{1,6}){0,3})"
_LISTED = r"(?:==|-| {1,60})"  # by `pip freeze`, `pip install` and `pip list`
# Each: a text that is quick to look for, the fact, and how to read it. A later one on a line wins.
_CLUES = [
    (word, fact, re.compile(pattern))
    for word, fact, pattern in (
        (" (v", "vllm", rf"(?:LLM engine|Launching vLLM) \({_RELEASE}"),
        ("ersion", "vllm", rf"(?:vLLM (?:API )?server|█ +) version {_RELEASE}"),
        ("ersion", "vllm", rf"vLLM Version *: {_RELEASE}"),
        ("vllm", "vllm", rf"(?<![\w/.-])vllm{_LISTED}{_RELEASE}"),
        ("ersion", "vllm_ascend", rf"vLLM Ascend Version *: {_RELEASE}"),
        ("scend", "vllm_ascend", rf"vllm[-_]ascend(?::|{_LISTED}){_RELEASE}"),
        ("scend", "plugin", r"(plugin ascend is activated|\[vllm-ascend\]|vllm_ascend[/.])"),
        ("cann-", "cann", r"/cann-(\d{1,3}\.\d{1,3}\.\d{1,3})"),
        ("vllm-ascend:", "chip", r"vllm-ascend:[\w.-]{1,40}?-(a3|a5|310p)\b"),
        ("310", "chip", r"(?i)(?:(?:Ascend ?|\| \d+ +)(310P\d?)|/_(310p)/|for (310P) device)"),
        ("910", "chip", r"(?i)(?:Ascend ?|\| \d+ +)(910(?:[BC]\d?|_9[35]\d*))"),
        ("950", "chip", r"(?i)Ascend(950\w{0,12})"),
        ("ascend_patches: ", "vllm", rf"ascend_patches: applied .{0, 4000} to vLLM {_RELEASE}"),
        ("ascend_patches: ", "chip", r"ascend_patches: applied .{0,4000} to vLLM .*? on (\w+)"),
        ("ascend_patches: ", "applied", r"ascend_patches: applied (.{0,4000}?) to vLLM"),
    )
]
_SWITCH = re.compile(r"ascend_patches: (\w+) is turned (on|off) by")
# Most lines of a log name vLLM or Ascend, so a block is searched for rarer texts than those.
TRIGGERS = (
    *(" (v", "ersion", "vllm=", "vllm ", "vllm-0", "ascend=", "ascend ", "ascend:", "ascend-0"),
    *("310P", "310p", "910B", "910C", "nd9", "ND9", "/cann-"),
    "ascend_patches: ",
)


def clues_in(text: str, applied: str) -> Iterator[tuple[str, str]]:
    if text.startswith("Initializing a V1 LLM engine"):
        yield "applied", ""  # this start has yet to say what it patched
    if switch := _SWITCH.match(text):
        others = [word for word in re.findall(r"\w+", applied) if word != switch[1]]
        yield "applied", " ".join([*others, switch[1]] if switch[2] == "on" else others)
    for word, fact, pattern in _CLUES:
        if word in text and (match := pattern.search(text)):
            yield fact, match[match.lastindex or 0]
