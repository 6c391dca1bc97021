"""Starts vLLM on the device at hand, and picks the checks that `verify` and `bench` run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ascend_patches.cli import machine
from ascend_patches.core.facts import Facts
from ascend_patches.errors import PatchError, summarise
from ascend_patches.patching import process
from ascend_patches.patching.notices import PatchStatus

if TYPE_CHECKING:
    import torch

    from ascend_patches.harness.checks import Check


@dataclass(frozen=True)
class Selection:
    facts: Facts
    device: "torch.device"
    checks: "dict[str, Check]"
    left_out: list[PatchStatus]

    @property
    def environment(self) -> dict[str, str | None]:
        return machine.for_bug_report(self.facts, str(self.device))

    @property
    def caption(self) -> str:
        caveat = f"\nThis ran on {self.device.type}, not on an NPU."
        return machine.headline(self.environment) + ("" if self.device.type == "npu" else caveat)


def select(ids: list[str]) -> Selection:
    manager = process.manager()
    manager.advance(decide=True, may_ask_runtime=True)
    patches = {p.id: p for p in (map(machine.patch_named, ids) if ids else manager.patches)}
    wanted = [record for record in manager.status() if record.id in patches]
    if manager.error:
        raise manager.error
    if not any(record.state in ("pending", "applied", "failed") for record in wanted):
        raise PatchError(
            f"no patch to run: {wanted[0].id} is {wanted[0].state}: {wanted[0].reason}."
        )
    try:
        from ascend_patches.harness.checks import check_of
        from ascend_patches.harness.worker import start

        device = start()
    except PatchError:
        raise
    except Exception as error:
        raise PatchError(
            f"vLLM does not start on this device ({summarise(error)}). Free the device, or choose "
            "another with ASCEND_RT_VISIBLE_DEVICES, and check that vLLM serves unpatched."
        ) from error
    facts, records = machine.here()
    checks, left_out = {}, []
    for record in records:
        if patch := patches.get(record.id):
            if record.state != "applied":
                left_out.append(record)
                continue
            try:
                if check := check_of(patch):
                    checks[record.id] = check
                else:
                    left_out.append(PatchStatus(record.id, "skipped", "its entry names no check"))
            except Exception as error:
                reason = f"its check does not load ({summarise(error)})"
                left_out.append(PatchStatus(record.id, "failed", reason))
    return Selection(facts, device, checks, left_out)
