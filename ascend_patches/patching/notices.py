"""What the operator is told: each problem once, and one line on what applied."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ascend_patches.core.facts import Facts
from ascend_patches.core.gates import Decision
from ascend_patches.core.profiles import UNKNOWN_ASCEND
from ascend_patches.core.registry.records import Patch
from ascend_patches.core.runtime import logger
from ascend_patches.core.settings import Settings
from ascend_patches.errors import PatchError


@dataclass(frozen=True)
class PatchStatus:
    """`state` is applied, pending, skipped, disabled or failed. `backend` is triton or torch."""

    id: str
    state: str
    reason: str
    calls: int = 0
    backend: str | None = None
    # Why it does not run as it should: a kernel out of service, a failed self-check, untested code.
    fallback: str | None = None
    verdict: str | None = None  # of the self-check
    errors: int = 0
    audited: int = 0
    mismatches: int = 0
    handed_back: dict[str, int] = field(
        default_factory=dict
    )  # steps left to the release, by reason


class Notices:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        # A command serves nobody, and must be able to show why a start has stopped.
        self.is_a_command = False
        self.warnings: list[str] = []
        self._stops: dict[str, None] = {}

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            logger.warning("ascend_patches: %s", message)

    def complain(self, message: str) -> None:
        """Warn, or in strict mode keep the message until it is safe to raise."""
        if self.strict:
            self._stops[f"ASCEND_PATCHES_STRICT stops the start: {message}"] = None
        else:
            self.warn(message)

    def stop(self, message: str) -> None:
        """Keep the message until it is safe to raise."""
        if not self.is_a_command:
            self._stops[f"ascend_patches stops the engine: {message}"] = None

    def raise_if_stopped(self) -> None:
        if self._stops:
            raise PatchError(" ".join(self._stops))

    def of_settings(self, settings: Settings) -> None:
        for name in settings.unknown:
            self.warn(f"{name} is ignored: it names no setting and no patch. Unset it.")

    def of_machine(self, facts: Facts) -> None:
        for build in facts.builds:
            if build.is_mislabelled:
                logger.info("ascend_patches: %s: %s says so.", build, build.stated_by or "its code")
        for problem in facts.problems:
            self.complain(problem)
        if facts.profile is UNKNOWN_ASCEND:
            self.warn(
                f"the chip {facts.chip!r} is unknown to this release, so the patches use their "
                "torch back end. Set ASCEND_PATCHES_DEVICE to a profile that fits it."
            )

    def of_decisions(self, patches: Iterable[Patch], decisions: Mapping[str, Decision]) -> None:
        ids_by_reason: dict[str, list[str]] = {}
        for patch in patches:
            if patch.displaces and decisions[patch.id].state != "disabled":
                self.warn(
                    f"the built-in patch {patch.id} is left out, because a patch in {patch.source} "
                    "has its id. To have both, give yours another id."
                )
            if overridden := decisions[patch.id].overridden:
                self.warn(
                    f"{patch.toggle}=force overrides a known reason to skip it: "
                    f"{overridden}. Unset it, unless this build differs from its release."
                )
            if decisions[patch.id].replaced:
                self.warn(f"{patch.id} is skipped: {decisions[patch.id].reason}.")
            if decisions[patch.id].untested:
                reason = decisions[patch.id].reason.replace(patch.toggle, "ASCEND_PATCH_<ID>")
                ids_by_reason.setdefault(reason, []).append(patch.id)
        for reason, ids in ids_by_reason.items():
            self.complain(f"{', '.join(ids)} skipped: {reason}.")

    def announce(self, records: Sequence[PatchStatus], facts: Facts) -> None:
        # A server is running by now, so even strict mode only warns.
        for message in failures(records):
            self.warn(message)
        applied = [f"{r.id} ({r.backend})" for r in records if r.state == "applied"]
        if applied and facts.profile:
            outcome = f"applied {', '.join(applied)} to vLLM {facts.vllm} on {facts.profile.name}"
            if pending := [record.id for record in records if record.state == "pending"]:
                outcome += f"; not loaded yet: {', '.join(pending)}"
        else:
            ((reason, count),) = Counter(record.reason for record in records).most_common(1)
            outcome = (
                f"applied nothing: {reason}" if 2 * count > len(records) else "applied nothing"
            )
        logger.info("ascend_patches: %s. `ascend-patches status` says why.", outcome)


def failures(records: Iterable[PatchStatus]) -> list[str]:
    return [f"{r.id} is not applied: {r.reason}." for r in records if r.state == "failed"]
