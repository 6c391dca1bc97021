"""What the self-check keeps on disk: its trials, and a mark for each one that is under way."""

import fcntl
import hashlib
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ascend_patches.core import files, settings
from ascend_patches.core.facts import Facts
from ascend_patches.core.registry import loader
from ascend_patches.errors import PatchError
from ascend_patches.patching.detect import software_versions
from ascend_patches.self_check.verdicts import Trial, Trials, Verdict

# A process that hangs in the driver may never let go of its mark.
_LONGEST_TRIAL_SECONDS = 900


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


class Store:
    """One folder for each chip and set of software, so that any upgrade is checked afresh."""

    def __init__(self, facts: Facts, environ: Mapping[str, str]) -> None:
        assert facts.profile is not None
        # A build from a clone keeps its version while its code changes.
        code = [loader.BUILT_IN, *sorted(loader.BUILT_IN.parent.rglob("*.py"))]
        sources = list(map(Path.read_bytes, code))
        key = _digest(software_versions(facts), facts.profile.name, sources)
        cache = settings.path(environ, "XDG_CACHE_HOME", "~/.cache")
        self.folder = cache / "ascend_patches" / f"self-check-{key}"
        self.write_error: OSError | None = None

    def load(self, card_and_model: object) -> Trials:
        """A damaged file costs only a new check."""
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, PatchError):
            saved = files.read_json(self._path(card_and_model))["trials"]
            return {p: {name: _trial(**t) for name, t in each.items()} for p, each in saved.items()}
        return {}

    def save(self, card_and_model: object, trials: Trials, verdicts: Mapping[str, Verdict]) -> None:
        content = {
            "trials": {
                patch: {name: asdict(trial) for name, trial in each.items()}
                for patch, each in trials.items()
                if all(trial.is_final for trial in each.values())
            },
            "verdicts": {patch: verdict.text for patch, verdict in verdicts.items()},
        }
        with self._writing():
            files.write_json(self._path(card_and_model), content)

    def last_verdicts(self) -> dict[str, str]:
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, PatchError):
            newest = max(self.folder.glob("*.json"), key=os.path.getmtime)
            return {patch: str(text) for patch, text in files.read_json(newest)["verdicts"].items()}
        return {}

    def abandoned_mark(self, name: str) -> Path | None:
        """Another worker's trial that is still under way is no hang."""
        for mark in self.folder.glob(f"{name}.*.mark"):
            with suppress(OSError), mark.open() as file:
                if time.time() - mark.stat().st_mtime < _LONGEST_TRIAL_SECONDS:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                # Its owner removes it before letting go.
                if mark.exists():
                    return mark
        return None

    @contextmanager
    def marked(self, name: str) -> Iterator[None]:
        """The mark stays if the block is interrupted, since that is how a hang is ended."""
        mark, file = self.folder / f"{name}.{uuid.uuid4().hex[:8]}.mark", None
        with self._writing():
            # Named only once it is locked, so that no reader takes it for an abandoned one.
            file = mark.with_suffix(".new").open("x")
            fcntl.flock(file, fcntl.LOCK_EX)
            os.fsync(file.fileno())  # a hang may end in a reset of the host
            mark.with_suffix(".new").replace(mark)
        try:
            yield
            with suppress(OSError):
                mark.unlink()
        finally:
            if file:
                file.close()

    def _path(self, card_and_model: object) -> Path:
        return self.folder / f"{_digest(card_and_model)}.json"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
        try:
            yield
        except OSError as error:
            self.write_error = error


def _trial(problem: Any, microseconds: Any, tiling: Any, is_final: Any) -> Trial:
    measured = {str(name): float(value) for name, value in tiling.items()}
    return Trial(str(problem), microseconds and float(microseconds), measured, bool(is_final))
