"""What the self-check keeps on disk: its trials, and a mark for each one that is under way."""

import fcntl
import hashlib
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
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

    def __init__(self, facts: Facts, environ: Mapping[str, str], card: object = None) -> None:
        assert facts.profile is not None
        # A build from a clone keeps its version while its code changes.
        code = [loader.BUILT_IN, *sorted(loader.BUILT_IN.parent.rglob("*.py"))]
        sources = list(map(Path.read_bytes, code))
        key = _digest(software_versions(facts), facts.profile.name, sources)
        cache = settings.path(environ, "XDG_CACHE_HOME", "~/.cache")
        self.folder = cache / "ascend_patches" / f"self-check-{key}"
        self.write_error: OSError | None = None
        self._card = _digest(card)  # one card of a host may be faulty

    def load(self, model: object) -> Trials:
        saved = _intact(self._path(model)).get("trials", {})
        return {p: {name: Trial(**t) for name, t in each.items()} for p, each in saved.items()}

    def save(self, model: object, trials: Trials, verdicts: Mapping[str, Verdict]) -> None:
        content = {
            "trials": {
                patch: {name: asdict(trial) for name, trial in each.items()}
                for patch, each in trials.items()
                if all(trial.is_final for trial in each.values())
            },
            "verdicts": {patch: verdict.text for patch, verdict in verdicts.items()},
        }
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            files.write_json(self._path(model), {"content": content, "digest": _digest(content)})

    def last_verdicts(self) -> dict[str, str]:
        with suppress(OSError, ValueError):
            newest = max(self.folder.glob("*.json"), key=os.path.getmtime)
            return dict(_intact(newest).get("verdicts", {}))
        return {}

    def stops(self, name: str) -> int:
        """How many starts in a row have ended during this trial, on this card.

        A mark holds that number, since one kill may leave the marks of several workers.
        """
        return max((int(mark.stem[-1]) for mark in self._abandoned(name)), default=0)

    @contextmanager
    def marked(self, name: str) -> Iterator[None]:
        """The mark stays if the block is interrupted, since that is how a hang is ended."""
        tally = min(self.stops(name) + 1, 9)
        mark = self.folder / f"{name}.{self._card}.{uuid.uuid4().hex[:8]}.{tally}.mark"
        with ExitStack() as held:
            with self._writing():
                self.folder.mkdir(parents=True, exist_ok=True)
                # Named only once it is locked, so that no reader takes it for an abandoned one.
                file = held.enter_context(mark.with_suffix(".new").open("x"))
                fcntl.flock(file, fcntl.LOCK_EX)
                os.fsync(file.fileno())  # a hang may end in a reset of the host
                mark.with_suffix(".new").replace(mark)
            yield
            self._remove([mark, *self._abandoned(name)])

    def forgive(self, name: str) -> None:
        """Let the next start try it again, on every card."""
        self._remove(list(self._abandoned(name, card="*")))

    def _abandoned(self, name: str, card: str = "") -> Iterator[Path]:
        """Another worker's trial that is still under way is no hang."""
        for mark in self.folder.glob(f"{name}.{card or self._card}.*.[1-9].mark"):
            with suppress(OSError), mark.open() as file:
                if time.time() - mark.stat().st_mtime < _LONGEST_TRIAL_SECONDS:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                # Its owner removes it before letting go.
                if mark.exists():
                    yield mark

    def _remove(self, marks: list[Path]) -> None:
        for mark in marks:
            with self._writing():
                mark.unlink(missing_ok=True)

    def _path(self, model: object) -> Path:
        return self.folder / f"{_digest(self._card, model)}.json"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.write_error = self.write_error or error


def _intact(path: Path) -> dict[str, Any]:
    """A file that has changed at all costs only a new check."""
    with suppress(OSError, ValueError, TypeError, KeyError, PatchError):
        saved = files.read_json(path)
        if _digest(saved["content"]) == saved["digest"]:
            return dict(saved["content"])
    return {}
