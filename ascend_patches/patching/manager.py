"""Takes every patch from its declaration to its state in this process."""

import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType

import wrapt

from ascend_patches import runtime, tuning
from ascend_patches.errors import PatchError, summarise
from ascend_patches.gating import settings
from ascend_patches.gating.decision import decide_all
from ascend_patches.gating.facts import Facts
from ascend_patches.patching.notices import Notices, PatchStatus, failures
from ascend_patches.patching.sites import SEE_DRIFT, Binding
from ascend_patches.registry import loader
from ascend_patches.registry.records import Patch, Target
from ascend_patches.runtime import logger

__all__ = ["Manager", "PatchStatus"]


@dataclass
class _Progress:
    patch: Patch
    state: str
    reason: str
    unbound: list[Target] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)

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
        self._may_raise = False
        self.facts: Facts | None = None
        self.settings = settings.Settings()
        self.error: PatchError | None = None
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
            modules = {t.symbol.module for patch in self.patches for t in patch.targets}
            for name in {"vllm", *modules}:
                # wrapt calls back at once for a module that is still being imported.
                if name not in sys.modules:
                    wrapt.register_post_import_hook(self._on_import, name)
            self.advance()
        self._may_raise = True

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
        return any(progress.state in ("pending", "applied") for progress in self._progress)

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
                if progress.state in ("pending", "applied"):
                    progress.end("disabled", "reverted by ascend_patches.revert()")

    def advance(self, decide: bool = False) -> None:
        """Bind every target whose module has finished loading."""
        with self._lock:
            # A stop raised into an import of our own would pass for that import's fault.
            may_raise, self._may_raise = self._may_raise, False
            try:
                if decide or self._is_loaded("vllm"):
                    self._decide()
                for progress in self._progress:
                    self._bind(progress)
            finally:
                self._may_raise = may_raise

    def _on_import(self, module: ModuleType) -> None:
        self._loaded.add(module.__name__)
        self.advance()
        if self._may_raise:
            self.notices.raise_if_strict()

    def _is_loaded(self, name: str) -> bool:
        module = sys.modules.get(name)
        importing = getattr(getattr(module, "__spec__", None), "_initializing", False)
        return module is not None and (name in self._loaded or not importing)

    def _decide(self) -> None:
        with self._lock:
            if self._decided:
                return
            self._decided = True
            try:
                facts = self.facts = self._find_facts()
                decisions = decide_all(self.patches, facts, self.settings)
            except PatchError as error:
                self._reject(error)
                return
            self._configure_operations(facts)
            for progress in self._progress:
                decision = decisions[progress.patch.id]
                progress.state, progress.reason = decision.state, decision.reason
                progress.unbound = list(decision.targets)
            self.notices.of_machine(facts)
            self.notices.of_untested(self.patches, decisions)
            for progress in self._progress:
                self._check_modules_exist(progress)
            runtime.on_first_use = lambda: self.notices.announce(self.snapshot(), facts)

    def _check_modules_exist(self, progress: _Progress) -> None:
        """A patch would otherwise wait for ever, in silence, for a module that has moved."""
        for symbol in [target.symbol for target in progress.unbound if not target.optional]:
            # Late, as in _find_facts.
            from ascend_patches.patching.detect import is_importable

            if not is_importable(symbol.package):
                return progress.end("skipped", f"{symbol.package} is not installed")
            if not is_importable(symbol.module):
                cause = f"{symbol.module} does not exist in this build. {SEE_DRIFT}"
                return self._fail(progress, cause)

    def _configure_operations(self, facts: Facts) -> None:
        if profile := facts.profile:
            try:
                profile = tuning.tuned(facts, self._environ)
            except PatchError as error:
                # Tuning affects only speed, so the defaults can serve.
                self.notices.complain(str(error))
            runtime.configure(profile, strict_mode=self.settings.strict)

    def _find_facts(self) -> Facts:
        if not self.settings.enabled:
            return Facts(vllm=None, profile=None)
        # Reading package metadata is slow, and `import ascend_patches` should not be.
        from ascend_patches.patching.detect import detect

        return detect(self._environ, self.settings.device)

    def _bind(self, progress: _Progress) -> None:
        ready = [t for t in progress.unbound if self._is_loaded(t.symbol.module)]
        waiting = [t for t in progress.unbound if t not in ready]
        if not ready or not all(target.optional for target in waiting):
            return
        # Loading a replacement imports more modules, whose hooks come back here.
        progress.unbound = []
        try:
            for binding in [Binding(progress.patch.id, target) for target in ready]:
                binding.bind()
                progress.bindings.append(binding)
        except Exception as error:
            unforeseen = f"{summarise(error)}. {SEE_DRIFT}"
            self._fail(progress, str(error) if isinstance(error, PatchError) else unforeseen)
            return
        paths = dict.fromkeys(binding.target.symbol.path for binding in progress.bindings)
        progress.state, progress.reason = "applied", f"rebound {', '.join(paths)}"
        progress.unbound = waiting
        self._bind(progress)

    def _fail(self, progress: _Progress, cause_and_cure: str) -> None:
        progress.end("failed", f"{cause_and_cure}, or set {progress.patch.toggle}=0")
        self.notices.complain(*failures([self._status_of(progress)]))

    def _status_of(self, progress: _Progress) -> PatchStatus:
        patch, state, reason, backend = progress.patch, progress.state, progress.reason, None
        for binding in list(progress.bindings):
            if binding.target.role != "upkeep" and binding.is_displaced():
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
