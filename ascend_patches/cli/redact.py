"""Takes keys, names of hosts and users, addresses and folders out of a text."""

import os
import pwd
import re
import socket
from collections.abc import Mapping
from contextlib import suppress

_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|PROMPT|(^|_)[AS]K$", re.I)
_HOST = re.compile("HOST|ADDR|PROXY|ENDPOINT|SERVER|DOMAIN|(POD|NODE)_NAME|(^|_)IPS?$", re.I)
_USER = re.compile("USER(NAME)?$|LOGNAME", re.I)
# Such a value is a setting, as in TOKENIZERS_PARALLELISM=false.
_PLAIN = re.compile(r"\d{0,5}|true|false|yes|no|on|off|none|auto", re.I)
_CONTROL = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_IN_A_WORD = r"""[^\s"'`()<>\[\]{},;=|]"""
_URL = re.compile(r"""\b[a-z][\w+.-]{0,20}://[^\s"'<>]+""", re.I)
# In quotes, it may hold spaces.
_PATH = re.compile(
    rf"""(?<=["'])~?/[^"'\n]+(?=["'])|(?<!{_IN_A_WORD}){_IN_A_WORD}*/{_IN_A_WORD}+"""
)
_SOURCE = r"\.(?:py|c|cc|cpp|h|so)\b"
# Inside a package, a file's name is public.
_IN_A_PACKAGE = re.compile(
    r".*/(?:(?:site|dist)-packages/|lib/python[\d.]+/|(?=(?:ascend_patches|vllm|vllm_ascend)/))"
    rf"([\w/-]+{_SOURCE}.*)"
)
_DOMAINS = "com|net|org|edu|gov|cn|io|ai|cloud|local|localdomain|internal|intra|lan|corp|svc"
_PATTERNS = {
    r"""(key|secret|password|token|prompt|host|hostname|user|username)(["']?\s?[=:]\s?)"""
    r"""(?!<)("[^\n]*"|'[^\n]*'|\S+)""": r"\1\2<hidden>",
    r"\b(bearer|basic) [\w.~+/=-]{8,}|\b(sk-|hf_|ghp_)[\w-]{16,}": "<key>",
    r"\b(?=(?:[a-z]*\d){3})[a-z\d]{24,}\b": "<key>",
    r"(?<![\w.+-])[\w.+-]+@[\w.-]+": "<address>",
    r"(?<![\d.])\d{1,3}(\.\d{1,3}){3}(?!\.?\d)(:\d+)?": "<address>",
    # IPv6, and a network card's.
    r"(?<!\w)(?=[\da-f:]*::[\da-f]|(?:[\da-f]+:){5})[\da-f:]{3,45}(%\w+)?(?![\w:])": "<address>",
    rf"(?<![\w.-])[\w.-]+\.({_DOMAINS})(?![\w(]|\.\w)(:\d+)?": "<host>",
    # With a port, which is not a source file's line or the time of day.
    rf"(?<![\w./-])(?![\w.-]*{_SOURCE})[a-z][\w.-]*:\d{{2,5}}(?![\w:])": "<host>",
}


def redact(text: str, environ: Mapping[str, str]) -> str:
    text = _CONTROL.sub("", text)
    for secret in _values(environ, _SECRET):
        for line in filter(None, secret.splitlines()):
            text = text.replace(line, "<key>")
    for folder in _own_folders():  # they may hold spaces
        text = re.sub(rf"{re.escape(folder)}(?![\w.-])", "/folder", text)
    text = _PATH.sub(_public_part, _URL.sub("<url>", text))
    for pattern, mark in _PATTERNS.items():
        text = re.sub(pattern, mark, text, flags=re.I)
    # No look-up of this host's full name, which would ask a name server.
    hosts = [socket.gethostname(), *_values(environ, _HOST)]
    hosts = [each for value in hosts for each in value.split(",")]
    names = dict.fromkeys((*hosts, *(host.partition(".")[0] for host in hosts)), "<host>")
    names |= dict.fromkeys((*_login(), *_values(environ, _USER)), "<user>")
    for name in sorted(names, key=len, reverse=True):
        if not _PLAIN.fullmatch(name):
            whole = rf"(?<![^\W_]){re.escape(name)}(?![^\W_])"
            text = re.sub(whole, names[name], text, flags=re.I)
    return text


def _values(environ: Mapping[str, str], names: re.Pattern[str]) -> list[str]:
    """The longest first, since it may hold another. Our own settings hold nothing private."""
    values = (
        value.strip()
        for name, value in environ.items()
        if names.search(name) and not name.startswith("ASCEND_PATCH_")
    )
    return sorted((value for value in values if not _PLAIN.fullmatch(value)), key=len, reverse=True)


def _own_folders() -> list[str]:
    folders = [os.path.expanduser("~")]
    with suppress(FileNotFoundError):
        folders.append(os.getcwd())
    return sorted((folder for folder in folders if " " in folder), key=len, reverse=True)


def _login() -> list[str]:
    with suppress(KeyError):  # a container's user may have no name
        return [pwd.getpwuid(os.getuid()).pw_name]
    return []


def _public_part(found: re.Match[str]) -> str:
    path = found[0]
    if path.count("/") == 1 and not path.startswith(("/", "~", ".")):
        return path  # as in "case/s"
    if inside := _IN_A_PACKAGE.fullmatch(path):
        return inside[1]
    name = path.rpartition("/")[2]
    return f"<folder>/{name}" if re.search(_SOURCE, name) else "<path>"
