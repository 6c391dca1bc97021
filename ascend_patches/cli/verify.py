"""`ascend-patches verify`."""

import argparse
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from tqdm import tqdm

from ascend_patches.cli import machine
from ascend_patches.cli.output import Report, table
from ascend_patches.cli.selection import Selection, select
from ascend_patches.core import runtime
from ascend_patches.errors import PatchError, summarise
from ascend_patches.patching import process

if TYPE_CHECKING:
    from ascend_patches.harness.checks import Case

SUMMARY = "Run each patch on this device, against a plain reference, or check a running server."
_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")


@dataclass(frozen=True)
class Result:
    patch: str
    case: str | None
    result: str  # pass, mismatch, error or skipped
    backend: str | None = None
    detail: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ids", nargs="*", metavar="ID", help="patches, or with --url options; default: all"
    )
    parser.add_argument("--url", help="check the server at http://HOST:PORT; probes may kill it")
    parser.add_argument("--model", metavar="NAME", help="default: the first that it serves")
    parser.add_argument("--logprobs-mode", choices=_MODES, help="the mode that it was started with")
    parser.add_argument(
        "--idle", action="store_true", help="it has no other clients, though no metric shows that"
    )


def run(args: argparse.Namespace) -> Report:
    if args.url is not None:
        # Only this form needs an HTTP client.
        from ascend_patches.cli import verify_url

        return verify_url.run(args)
    if args.model or args.logprobs_mode or args.idle:
        raise PatchError("--model, --logprobs-mode and --idle describe a server. Add its --url.")
    selection = select(args.ids)
    results = _self_check(selection)
    # A kernel that has hung, or written where it must not, is not launched again.
    checks = {
        name: check
        for name, check in selection.checks.items()
        if all(r.result == "pass" for r in results if r.patch == name)
    }
    cases = [
        (name, case) for name, check in checks.items() for case in check.cases(selection.device)
    ]
    with tqdm(cases, unit="case", leave=False) as progress:
        for name, case in progress:
            progress.set_description(name)
            results.append(_run_case(name, case))
    for name in checks:
        if not runtime.calls[name]:
            results.append(Result(name, None, "error", None, "no case reached the patch"))
    for record in selection.left_out:
        outcome = "error" if record.state in ("failed", "pending") else "skipped"
        results.append(Result(record.id, None, outcome, None, record.reason))
    passed = sum(result.result == "pass" for result in results)
    failed = sum(result.result in ("mismatch", "error") for result in results)
    rows = [(r.patch, r.case, r.backend, r.result, r.detail) for r in results]
    text = table(("PATCH", "CASE", "BACK END", "RESULT", "DETAIL"), rows)
    ok = bool(passed) and not failed
    return Report(
        {
            "ok": ok,
            "environment": selection.environment,
            "results": list(map(asdict, results)),
            "patches": list(map(asdict, process.manager().status())),
        },
        f"{selection.caption}\n\n{text}\n\n{passed} passed, {failed} failed",
        ok,
    )


def _self_check(selection: Selection) -> list[Result]:
    """The check of every start, which also puts a kernel that fails it out of service."""
    import torch

    from ascend_patches.harness.checks import Model
    from ascend_patches.harness.scenarios import SMALL_VOCAB, VOCAB
    from ascend_patches.self_check.run import afresh

    # Triton's interpreter would take minutes over a whole vocabulary.
    sizes = (
        (SMALL_VOCAB, torch.float32, 256)
        if selection.device.type == "cpu"
        else (VOCAB, torch.float16, 8192)
    )
    patches = {name: machine.patch_named(name) for name in selection.checks}
    results = []
    for name, verdict in afresh(
        process.manager(), patches.values(), Model(selection.device, *sizes)
    ).items():
        if verdict.failure and (operation := patches[name].operation):
            runtime.demote(operation, verdict.failure)
        outcome = "mismatch" if verdict.is_wrong else "error" if verdict.failure else "pass"
        results.append(Result(name, "self-check", outcome, None, verdict.text))
    return results


def _run_case(name: str, case: "Case") -> Result:
    operation = machine.patch_named(name).operation
    outcome, detail = "pass", ""
    try:
        case.run()
    except AssertionError as error:
        outcome, detail = "mismatch", " ".join(str(error).split())
    except Exception as error:
        outcome, detail = "error", summarise(error)
    if outcome == "pass" and operation and operation in runtime.demoted:
        outcome, detail = "error", f"right, but not in Triton: {runtime.demoted[operation]}"
    backend = runtime.backend_of(operation) if operation else "torch"
    return Result(name, case.name, outcome, backend, detail)
