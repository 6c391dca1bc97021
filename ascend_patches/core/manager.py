"""Takes every patch from its declaration to its state in this process.

Nothing is imported under the lock: an import hook runs with its module's own lock held, so that
could deadlock two threads. A thread claims a piece of work, and the others pass it by.
"""

import sys
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType

import wrapt

from ascend_patches.core import runtime, settings
from ascend_patches.core.binding import Binding
from ascend_patches.core.facts import Facts
from ascend_patches.core.gates import decide_all
from ascend_patches.core.notices import Notices, PatchStatus, failures
from ascend_patches.core.registry import loader
from ascend_patches.core.registry.records import Patch, Target
from ascend_patches.core.runtime import logger
from ascend_patches.core.signatures import SEE_DRIFT
from ascend_patches.device import tuning
from ascend_patches.errors import LimitError, PatchError, summarise

# A stop raised into an import of our own would pass for that import's fault.
_advancing = ContextVar("advancing", default=False)


@dataclass
class _Progress:
    patch: Patch
    state: str
    reason: str
    unbound: list[Target] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    claimed: bool = False

    @property
    def is_active(self) -> bool:
        return self.state in ("pending", "applied")

    def end(self, state: str, reason: str) -> None:
        while self.bindings:
            self.bindings.pop().undo()
        self.state, self.reason, self.unbound = state, reason, []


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
        self.patches = loader.load()
        enabled = True
        try:
            enabled = settings.is_enabled(environ)
            if sites := settings.site_registries(environ):
                self.patches = loader.load(sites)
            self.settings = settings.parse(environ, self.patches)
        except PatchError as error:
            # The master switch must work whatever else is wrong.
            self.settings = settings.Settings(enabled=enabled)
            self.error = error if enabled else None
        self.notices = Notices(self.settings.strict)
        self._progress = [_Progress(p, "pending", "vLLM is not loaded") for p in self.patches]

    def arm(self) -> None:
        if self.error:
            self._reject(self.error)
            return
        if self.settings.enabled:
            self.notices.of_settings(self.settings)
            targets = [target for patch in self.patches for target in patch.targets]
            for name in {"vllm", *(s.module for t in targets for s in (t.symbol, t.code))}:
                # wrapt calls back at once for a module that is still being imported.
                if name not in sys.modules:
                    wrapt.register_post_import_hook(self._on_import, name)
            self.advance()
        self._armed = True

    def start(self) -> None:
        """Apply what can be applied, and raise what must stop a server from starting."""
        records = self.status()
        if self.error:
            raise PatchError(f"ascend_patches: {self.error}")
        for message in failures(records):
            self.notices.complain(message)
        self.notices.raise_if_strict()
        if not self.is_active():
            runtime.note_use()

    def is_active(self) -> bool:
        return any(progress.is_active for progress in self._progress)

    def status(self) -> list[PatchStatus]:
        self.advance(decide=True)
        return self.snapshot()

    def snapshot(self) -> list[PatchStatus]:
        """Report without changing anything, so that any thread may call it."""
        return [self._status_of(progress) for progress in self._progress]

    def revert(self) -> None:
        with self._lock:
            self._decided = True
            for progress in reversed(self._progress):
                if progress.is_active:
                    progress.end("disabled", "reverted by ascend_patches.revert()")

    def advance(self, decide: bool = False) -> None:
        """Bind every target whose module has finished loading."""
        token = _advancing.set(True)
        try:
            if decide or self._is_loaded("vllm"):
                self._decide()
            for progress in self._progress:
                while ready := self._claim(progress):
                    self._bind(progress, ready)
        finally:
            _advancing.reset(token)

    def _on_import(self, module: ModuleType) -> None:
        self._loaded.add(module.__name__)
        self.advance()
        if self._armed and not _advancing.get():
            self.notices.raise_if_strict()

    def _is_loaded(self, name: str) -> bool:
        return sys.modules.get(name) is not None and not self._is_loading(name)

    def _is_loading(self, name: str) -> bool:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        return getattr(spec, "_initializing", False) and name not in self._loaded

    def _decide(self) -> None:
        with self._lock:
            if self._decided:
                return
            self._decided = True
        # Reading package metadata is slow, and `import ascend_patches` should not be.
        from ascend_patches.device.detect import detect, is_importable

        try:
            facts = Facts(vllm=None, profile=None)
            if self.settings.enabled:
                facts = detect(self._environ, self.settings.device)
            self.facts = facts
            decisions = decide_all(self.patches, facts, self.settings)
        except PatchError as error:
            self._reject(error)
            return
        self._configure_operations(facts)
        self.notices.of_machine(facts)
        self.notices.of_decisions(self.patches, decisions)
        runtime.on_first_use = lambda: self.notices.announce(self.snapshot(), facts)
        for progress in self._progress:
            decision = decisions[progress.patch.id]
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
                elif installed:
                    self._fail(progress, f"{lost.module} does not exist in this build. {SEE_DRIFT}")
                else:
                    progress.end("skipped", f"{lost.package} is not installed")

    def _configure_operations(self, facts: Facts) -> None:
        if profile := facts.profile:
            try:
                profile = tuning.tuned(facts, self._environ)
            except PatchError as error:
                # Tuning affects only speed, so the defaults can serve.
                self.notices.complain(str(error))
                self.file_over_limit = isinstance(error, LimitError)
            runtime.configure(profile, strict_mode=self.settings.strict)

    def _claim(self, progress: _Progress) -> list[Target]:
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

    def _bind(self, progress: _Progress, ready: list[Target]) -> None:
        try:
            rank = self.patches.index(progress.patch)
            bindings = [Binding(progress.patch.id, target, rank) for target in ready]
            with self._lock:
                if progress.is_active:
                    for binding in bindings:
                        binding.bind()
                        progress.bindings.append(binding)
                    paths = dict.fromkeys(bound.target.symbol.path for bound in progress.bindings)
                    progress.state, progress.reason = "applied", f"rebound {', '.join(paths)}"
                    progress.unbound = [t for t in progress.unbound if t not in ready]
        except Exception as error:
            # Python refuses to wait for another thread's import, if that waits for this thread.
            if not any(self._is_loading(target.code.module) for target in ready):
                unforeseen = f"{summarise(error)}. {SEE_DRIFT}"
                self._fail(progress, str(error) if isinstance(error, PatchError) else unforeseen)
        finally:
            progress.claimed = False

    def _fail(self, progress: _Progress, cause_and_cure: str) -> None:
        with self._lock:
            progress.end("failed", f"{cause_and_cure}, or set {progress.patch.toggle}=0")
        self.notices.complain(*failures([self._status_of(progress)]))

    def _status_of(self, progress: _Progress) -> PatchStatus:
        patch, state, reason, backend = progress.patch, progress.state, progress.reason, None
        for binding in list(progress.bindings):
            if binding.target.role != "bookkeeping" and binding.is_displaced():
                state = "failed"
                reason = (
                    f"another plugin replaced {binding.target.symbol} after it was patched. "
                    f"Remove that plugin, or set {patch.toggle}=0"
                )
        if state == "applied":
            backend = runtime.backend_of(patch.operation) if patch.operation else "torch"
            if patch.operation in runtime.demoted:
                reason = f"moved to the torch back end: {runtime.demoted[patch.operation]}"
        return PatchStatus(patch.id, state, reason, runtime.calls[patch.id], backend)

    def _reject(self, error: PatchError) -> None:
        self.error, self._decided = error, True
        for progress in self._progress:
            progress.end("failed", str(error))
        logger.error("ascend_patches: nothing is patched: %s", error)
