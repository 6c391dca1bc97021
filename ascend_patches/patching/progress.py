"""How far one patch has come in this process."""

from dataclasses import dataclass, field

from ascend_patches.core import runtime
from ascend_patches.core.registry.records import Patch, Target
from ascend_patches.patching import front_ends
from ascend_patches.patching.binding import Binding
from ascend_patches.patching.notices import PatchStatus


@dataclass(eq=False)
class Progress:
    patch: Patch
    state: str = "pending"
    reason: str = "vLLM is not loaded"
    unbound: list[Target] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    claimed: bool = False  # by a thread that is loading its code
    # Out of the step, with its bookkeeping still bound, so that it can come back at any step.
    suspended: tuple[str, str] | None = None

    @property
    def is_active(self) -> bool:
        return self.state in ("pending", "applied")

    def apply(self, bindings: list[Binding]) -> None:
        for binding in bindings:
            if binding.target.role == "bookkeeping" or not self.suspended:
                binding.bind()
            self.bindings.append(binding)
            self.unbound.remove(binding.target)
        paths = dict.fromkeys(binding.target.symbol.path for binding in self.bindings)
        self.state, self.reason = "applied", f"rebound {', '.join(paths)}"

    def suspend(self, state: str, reason: str) -> None:
        self.suspended = (state, reason)
        for binding in reversed(self._in_step()):
            binding.undo()

    def resume(self) -> None:
        self.suspended = None
        runtime.count("resumed", self.patch.id)
        for binding in self._in_step():
            binding.bind()

    def end(self, state: str, reason: str) -> None:
        while self.bindings:
            self.bindings.pop().undo()
        self.state, self.reason, self.unbound, self.suspended = state, reason, [], None

    def status(self) -> PatchStatus:
        patch, backend = self.patch, None
        state, reason = self.suspended or (self.state, self.reason)
        if self.is_active and not self.suspended:
            for loss in filter(None, map(Binding.loss, list(self.bindings))):
                state, reason = "failed", f"{loss}. Remove that plugin, or set {patch.toggle}=0"
            if loss := front_ends.loss_of(patch):
                state, reason = "failed", loss
        fallback = runtime.fallbacks.get(patch.id)
        if state == "applied" and not self.suspended:
            backend = runtime.backend_of(patch.operation) if patch.operation else "torch"
            fallback = fallback or runtime.demoted.get(patch.operation or "") or None
            if fallback:
                reason = f"on the {backend} back end: {fallback}"
        return PatchStatus(
            patch.id,
            state,
            reason,
            calls=runtime.calls[patch.id],
            backend=backend,
            fallback=fallback,
            verdict=runtime.verdicts.get(patch.id),
            errors=runtime.errors[patch.id],
            audited=runtime.audited[patch.id],
            mismatches=runtime.mismatched[patch.id],
            handed_back={
                why: steps
                for (of, why), steps in runtime.handed_back.copy().items()
                if of == patch.id
            },
        )

    def _in_step(self) -> list[Binding]:
        return [binding for binding in list(self.bindings) if binding.target.role != "bookkeeping"]
