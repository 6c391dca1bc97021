"""Takes every patch from its declaration to its state in this process.

Nothing is imported under the lock: an import hook runs with its module's own lock held, so that
could deadlock two threads. A thread claims a piece of work, and the others pass it by.
"""

import sys
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from types import ModuleType

import wrapt

from ascend_patches.core import runtime, settings
from ascend_patches.core.facts import Facts
from ascend_patches.core.gates import decide_all, decide_service, holds
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch, Target
from ascend_patches.core.runtime import logger
from ascend_patches.core.signatures import SEE_DRIFT
from ascend_patches.errors import LimitError, LoadError, PatchError, summarise
from ascend_patches.patching import audit, tuning
from ascend_patches.patching.binding import Binding
from ascend_patches.patching.notices import Notices, PatchStatus, failures
from ascend_patches.patching.progress import Progress

# A stop raised into an import of our own would pass for that import's fault.
_advancing = ContextVar("advancing", default=False)


class Manager:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._lock = threading.RLock()
        self._decided = False
        self._loaded: set[str] = set()
        # vLLM swallows an error in a plugin's import, so nothing raises until that is over.
        self._armed = False
        self.facts: Facts | None = None
        self.settings = settings.Settings()
        self.error: PatchError | None = None
        # A server starts without such a file, but a command calls it bad input.
        self.file_over_limit = False
        self.is_tuned = False
        # By fix that cannot serve: why the requests that need it are refused.
        self.refused: dict[str, str] = {}
        self.patches, self.services = loader.load(), loader.services()
        enabled = True
        try:
            enabled = settings.is_enabled(environ)
            if sites := settings.site_registries(environ):
                self.patches = loader.load(sites)
            self.settings = settings.parse(environ, self.patches, self.services)
        except PatchError as error:
            # The master switch must work whatever else is wrong.
            self.settings = settings.Settings(enabled=enabled)
            self.error = error if enabled else None
        self.notices = Notices(self.settings.strict)
        self._entries = {patch.id: Progress(patch) for patch in self.patches}
        self._progress = [*self._entries.values(), *map(Progress, self.services)]

    def arm(self) -> None:
        if self.error:
            self._reject(self.error)
            return
        if self.settings.enabled:
            self.notices.of_settings(self.settings)
            targets = [target for progress in self._progress for target in progress.patch.targets]
            for name in {"vllm", *(s.module for t in targets for s in (t.symbol, t.code))}:
                # wrapt calls back at once for a module that is still being imported.
                if name not in sys.modules:
                    wrapt.register_post_import_hook(self._on_import, name)
            self.advance()
        self._armed = True

    def start(self) -> None:
        """Apply what can be applied, and raise what must stop a server from starting."""
        self.advance(decide=True)
        if self.error:
            raise PatchError(f"ascend_patches: {self.error}")
        for message in failures(self.snapshot()):
            self.notices.complain(message)
        self.notices.raise_if_stopped()
        if not self.is_active():
            runtime.note_use()

    def is_active(self) -> bool:
        """A patch that is lost counts too: the live reports and the metrics must show it."""
        return any(
            progress.is_active or progress.state == "failed" or name in runtime.fallbacks
            for name, progress in self._entries.items()
        )

    def status(self) -> list[PatchStatus]:
        self.advance(decide=True)
        self.advance(decide=True, may_ask_runtime=True)  # if nothing else could name the chip
        return self.snapshot()

    def snapshot(self) -> list[PatchStatus]:
        """Report without changing anything, so that any thread may call it."""
        return [progress.status() for progress in self._entries.values()]

    def is_serving(self, patch_id: str) -> bool:
        progress = self._entries.get(patch_id)
        return progress is not None and progress.state == "applied" and not progress.suspended

    def revert(self) -> None:
        with self._lock:
            self._decided, self._armed = True, False
            for progress in reversed(self._progress):
                if progress.is_active:
                    progress.end("disabled", "reverted by ascend_patches.revert()")

    def suspend(self, patch_id: str, state: str, reason: str) -> None:
        """Let the release's own code serve. `status` then shows this state and reason."""
        with self._lock:
            self._entries[patch_id].suspend(state, reason)

    def end(self, patch_id: str, state: str, reason: str) -> None:
        """Undo a patch for good, with its bookkeeping."""
        with self._lock:
            self._entries[patch_id].end(state, reason)

    def needs(self, patch: Patch) -> bool:
        """Tell whether the release's own code is known to be wrong without this patch."""
        assert self.facts is not None
        is_unused = any(holds(unused.when, self.facts) for unused in patch.unused)
        return patch.effect in ("crash", "output") and not is_unused

    def lose(self, patch_id: str, cause: str) -> None:
        """Take out a patch that has no form left that can serve.

        The release serves in place of a speed patch. Without a fix, the requests that need it are
        refused. Where they cannot be, `notices.raise_if_stopped` raises from now on.
        """
        patch = self._entries[patch_id].patch
        reason, accept = cause, f"To accept the fault, set {patch.toggle}=0 on every node"
        can_refuse = {"refusals", "rank_reports"} <= {
            p.patch.id for p in self._progress if p.is_active
        }
        if self.needs(patch) and patch.options and can_refuse:
            self.refused[patch_id] = cause
            options = " or ".join(patch.options).replace("&&", "and")
            reason = f"{cause}. Requests that set {options} are refused. {accept}"
        elif self.needs(patch):
            reason = f"{cause}. Without it: {patch.symptom} {accept}"
            self.notices.stop(f"{patch_id} cannot serve: {reason}.")
        self.suspend(patch_id, "failed", reason)
        self.notices.warn(*failures([self._entries[patch_id].status()]))

    def resume(self, patch_id: str) -> None:
        with self._lock:
            self._entries[patch_id].resume()

    def read_the_chip(self) -> None:
        """Ask the runtime for the chip's name, once that is safe, and load its tuning file."""
        from ascend_patches.patching.detect import chip_name

        if self.facts and self.facts.profile:
            if not self.facts.chip_is_named:
                chip = chip_name() or self.facts.chip
                self.facts = replace(self.facts, chip=chip, chip_is_named=True)
            try:
                tuned = tuning.tuned(self.facts, self._environ)
                runtime.retile(**vars(tuned.tiling))
                self.is_tuned = tuned is not self.facts.profile
            except PatchError as error:
                # Tuning affects only speed, so the defaults can serve.
                self.notices.complain(str(error))
                self.file_over_limit = isinstance(error, LimitError)

    def advance(self, decide: bool = False, may_ask_runtime: bool = False) -> None:
        """Bind every target whose module has finished loading."""
        token = _advancing.set(True)
        try:
            if decide or self._is_loaded("vllm"):
                self._decide(may_ask_runtime)
            for progress in self._progress:
                while ready := self._claim(progress):
                    self._bind(progress, ready)
        finally:
            _advancing.reset(token)

    def _on_import(self, module: ModuleType) -> None:
        self._loaded.add(module.__name__)
        self.advance()
        if self._armed and not _advancing.get():
            self.notices.raise_if_stopped()

    def _is_loaded(self, name: str) -> bool:
        return sys.modules.get(name) is not None and not self._is_loading(name)

    def _is_loading(self, name: str) -> bool:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        return getattr(spec, "_initializing", False) and name not in self._loaded

    def _decide(self, may_ask_runtime: bool) -> None:
        with self._lock:
            if self._decided:
                return
            self._decided = True
        # Reading package metadata is slow, and `import ascend_patches` should not be.
        from ascend_patches.patching.detect import after_set_device, detect, is_importable

        try:
            facts = Facts(vllm=None, profile=None)
            if self.settings.enabled:
                found = detect(self._environ, self.settings.device, may_ask_runtime)
                if found is None:
                    self._decided = False
                    after_set_device(self.status)
                    return
                facts = found
            self.facts = facts
            decisions = decide_all(self.patches, facts, self.settings)
        except PatchError as error:
            self._reject(error)
            return
        if facts.profile:
            runtime.configure(
                facts.profile, strict_mode=self.settings.strict, audit=self.settings.audit_share
            )
            if facts.chip_is_named:
                self.read_the_chip()
        self.notices.of_machine(facts)
        self.notices.of_decisions(self.patches, decisions)
        runtime.on_first_use(lambda: self.notices.announce(self.snapshot(), facts))
        for patch_id, decision in decisions.items():
            if decision.loss:
                runtime.note_fallback(patch_id, decision.loss)
        active = [
            patch
            for patch in self.patches
            if decisions[patch.id].state == "pending" or decisions[patch.id].loss
        ]
        for progress in self._progress:
            is_service = progress.patch in self.services
            decision = (
                decide_service(progress.patch, facts, self.settings, active)
                if is_service
                else decisions[progress.patch.id]
            )
            # A patch would otherwise wait for ever, in silence, for a module that has moved.
            required = (target.symbol for target in decision.targets if not target.optional)
            lost = next((symbol for symbol in required if not is_importable(symbol.module)), None)
            installed = lost is None or is_importable(lost.package)
            with self._lock:
                if not progress.is_active:
                    continue
                if lost is None:
                    progress.state, progress.reason = decision.state, decision.reason
                    progress.unbound = list(decision.targets)
                # A site may patch a vLLM that none of our own entries is for.
                elif installed and (
                    not is_service or any(p.source == loader.BUILT_IN for p in active)
                ):
                    self._fail(progress, f"{lost.module} does not exist in this build. {SEE_DRIFT}")
                else:
                    progress.end("skipped", f"{lost.package} is not installed")

    def _claim(self, progress: Progress) -> list[Target]:
        """Take the targets that can be bound now. The hook of a loading module comes back here."""
        with self._lock:
            ready = [
                target
                for target in progress.unbound
                if self._is_loaded(target.symbol.module)
                and not self._is_loading(target.code.module)
            ]
            if progress.claimed or not all(t.optional or t in ready for t in progress.unbound):
                return []
            progress.claimed = bool(ready)
            return ready

    def _bind(self, progress: Progress, ready: list[Target]) -> None:
        try:
            rank = self._progress.index(progress)
            bindings = [
                Binding(
                    progress.patch.id,
                    target,
                    rank,
                    partial(audit.audited, progress.patch, target.code),
                )
                for target in ready
            ]
            with self._lock:
                if progress.is_active:
                    progress.apply(bindings)
        except Exception as error:
            # Python refuses to wait for another thread's import, if that waits for this thread.
            if not any(self._is_loading(target.code.module) for target in ready):
                unforeseen = f"{summarise(error)}. {SEE_DRIFT}"
                cause = str(error) if isinstance(error, PatchError) else unforeseen
                # A target that does not fit is not the code that we pinned, whatever its file says.
                if isinstance(error, LoadError) and self._is_known_to_be_needed(progress.patch):
                    self.end(progress.patch.id, "failed", cause)
                    self.lose(progress.patch.id, cause)
                    self.notices.complain(*failures([progress.status()]))
                else:
                    self._fail(progress, cause)
        finally:
            progress.claimed = False

    def _is_known_to_be_needed(self, patch: Patch) -> bool:
        from ascend_patches.drift.recognition import is_as_pinned

        assert self.facts is not None
        return self.needs(patch) and is_as_pinned(patch, self.facts)

    def _fail(self, progress: Progress, cause_and_cure: str) -> None:
        with self._lock:
            progress.end("failed", f"{cause_and_cure}, or set {progress.patch.toggle}=0")
        self.notices.complain(*failures([progress.status()]))

    def _reject(self, error: PatchError) -> None:
        self.error, self._decided = error, True
        for progress in self._progress:
            progress.end("failed", str(error))
        logger.error("ascend_patches: nothing is patched: %s", error)
