"""`ascend-patches explain ID`."""

import argparse
from typing import Any

from ascend_patches.cli import machine
from ascend_patches.cli.report import Report, table
from ascend_patches.gating.decision import describe_range, targets_of


def run(args: argparse.Namespace) -> Report:
    patch = machine.patch_named(args.id)
    facts, records = machine.states(args)
    record = next(record for record in records if record.id == patch.id)
    targets = targets_of(patch, facts) or patch.targets
    data: dict[str, Any] = {
        "id": patch.id,
        "state": record.state,
        "reason": record.reason,
        "symptom": patch.symptom,
        "why": patch.why,
        "notes": patch.notes,
        "upstream": patch.upstream,
        "remove_when": patch.remove_when,
        "toggle": patch.toggle,
        "vllm": describe_range(patch.when.vllm & patch.tested_vllm),
        "vllm_ascend": describe_range(patch.when.vllm_ascend),
        "cann": describe_range(patch.cann),
        "needs": sorted(patch.when.needs),
        "without": sorted(patch.when.without),
        "targets": list(dict.fromkeys(str(target.symbol) for target in targets)),
        "registry": str(patch.source),
    }
    rows = [
        (key.replace("_", " ") if index == 0 else "", line)
        for key, value in data.items()
        if value and key != "id"
        for index, line in enumerate(value if isinstance(value, list) else [value])
    ]
    return Report(data, table(("patch", patch.id), rows))
