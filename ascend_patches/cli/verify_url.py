"""`ascend-patches verify --url`."""

import argparse
import itertools
import json
import shlex
import sys
from collections import Counter
from dataclasses import asdict
from typing import Any

from ascend_patches.cli.output import Report, table
from ascend_patches.remote.catalogue import selected
from ascend_patches.remote.check import Findings, Result, check
from ascend_patches.remote.connection import KEY


def run(args: argparse.Namespace) -> Report:
    findings = check(args.url, args.model, args.logprobs_mode, args.idle, args.ids)
    if findings.stopped:
        print(f"ascend-patches: the check stopped: {findings.stopped}", file=sys.stderr)
    counts = Counter(result.verdict for result in findings.results)
    is_faulty = bool(counts["wrong"] or counts["crash"])
    is_checked = is_faulty or (not findings.stopped and counts["right"] > 0)
    ok = is_checked and not is_faulty
    return Report({"ok": ok, **asdict(findings)}, _text(findings, counts), ok, is_checked)


def _text(findings: Findings, counts: Counter[str]) -> str:
    server = findings.server
    rows = [(result.option, result.verdict, result.reason) for result in findings.results]
    parts = [
        f"{server['model']} at {server['url']}, vLLM {server['vllm'] or 'of no stated version'}",
        table(("OPTION", "VERDICT", "REASON"), rows),
        *(_details(result, server["url"]) for result in findings.results if result.request),
    ]
    if findings.not_offered:
        parts.append(f"This server's API does not have {', '.join(findings.not_offered)}.")
    if rest := _after_the_crash(findings.results):
        command = shlex.join(["ascend-patches", "verify", "--url", server["url"], *rest])
        parts.append(f"To check the rest, start the server again and run:\n  {command}")
    parts.append(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return "\n\n".join(parts)


def _after_the_crash(results: list[Result]) -> list[str]:
    """Less those that build on the probe that killed the server, which would run again."""
    later = [r.option for r in itertools.dropwhile(lambda r: r.verdict != "crash", results)]
    return [name for name in later if later[0] not in (probe.name for probe in selected([name]))]


def _details(result: Result, url: str) -> str:
    def curl(request: dict[str, Any]) -> str:
        headers = f'-H "Authorization: Bearer ${KEY}" -H "Content-Type: application/json"'
        body = json.dumps(request["body"], separators=(",", ":"))
        return f"curl {shlex.quote(url + request['route'])} {headers} -d {shlex.quote(body)}"

    assert result.request
    lines = [f"{result.option}: {result.verdict}", f"  request   {curl(result.request)}"]
    if result.beside:
        lines.append(f"  beside    {curl(result.beside[0])}")
    fix = " or ".join(result.patches) or "no patch is known for this release; please report it"
    lines += [f"  expected  {result.expected}", f"  got       {result.got}", f"  fixed by  {fix}"]
    return "\n".join(lines)
