"""Every few seconds, an engine in use asks its ranks for their news, and acts on it.

The question takes its place among the steps, and no step waits for the answer. A front end gets
the reports of the last round, so a scrape of the metrics reaches no rank.
"""

import json
import threading
import time
from collections.abc import Sequence
from concurrent import futures
from functools import partial
from typing import Any

from ascend_patches.core import runtime
from ascend_patches.errors import PatchError, summarise
from ascend_patches.patching import live, process
from ascend_patches.patching.audit import Finding
from ascend_patches.server import engine, refusals
from ascend_patches.server.rank import News

# The name under which a front end calls for the ranks' reports.
REPORTS = "ascend_patches_reports"
_PERIOD_SECONDS = 5.0
# A busy engine reads the answer on its way to a later step's. An idle one must be told to.
_ANSWER_SECONDS = 1.0


def start(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    rounds = Rounds(self)
    # As text: a value that vLLM cannot encode would end the thread that sends all of its outputs.
    setattr(self, REPORTS, lambda: json.dumps(rounds.reports))
    setattr(self, refusals.LOST, lambda: json.dumps(process.manager().refused))
    # This comes before any request, so a front end's first call already gets reports.
    engine.between_steps(self, rounds.run_first)
    threading.Thread(target=rounds.run_forever, name="ascend_patches.rounds", daemon=True).start()
    return original(self, *args, **kwargs)


class Rounds:
    def __init__(self, core: Any) -> None:
        self.reports: list[dict[str, Any] | None] = []
        self._core = core
        self._have_disagreed = False

    def run_first(self) -> None:
        """The self-check's barrier misses a whole pipeline stage that runs unpatched."""
        self.run_now()
        if None in self.reports:
            raise PatchError(
                f"ascend_patches stops the engine: rank {self.reports.index(None)} runs unpatched. "
                "Install ascend_patches on every node, with the same settings. To serve without "
                "it, set ASCEND_PATCHES=0 on every node."
            )

    def run_now(self) -> None:
        self._follow(engine.ask_ranks(self._core, "news"))

    def run_forever(self) -> None:
        failing = False
        while True:
            time.sleep(_PERIOD_SECONDS)
            try:
                if engine.has_been_used.is_set():
                    self._run_beside_steps()
                    failing = False
            except Exception as error:
                if not failing:
                    runtime.logger.warning(
                        "ascend_patches: the engine cannot ask its ranks: %s.", summarise(error)
                    )
                failing = True

    def _run_beside_steps(self) -> None:
        with live.awaiting_ranks():
            if asked := engine.between_steps(self._core, self._ask).result():
                is_read = False
                while not is_read:
                    futures.wait([asked], _ANSWER_SECONDS)
                    is_read = engine.between_steps(self._core, partial(self._read, asked)).result()

    def _ask(self) -> Any:
        if not self._core.scheduler.has_requests():
            engine.has_been_used.clear()
        # Ray's futures are for a step's output alone, and its ranks answer beside their steps.
        if hasattr(self._core.model_executor, "forward_dag"):
            return self.run_now()
        return engine.ask_ranks(self._core, "news", wait=False)

    def _read(self, asked: futures.Future[Any]) -> bool:
        # Waiting for it would drain the steps that are under way.
        if not asked.done() and self._core.batch_queue:
            return False
        self._follow(asked.result())
        return True

    def _follow(self, ranks: Sequence[News | None]) -> None:
        self.reports = [news.report if news else None for news in ranks]
        for report in filter(None, self.reports):
            if report["refused"].keys() - (refused := process.manager().refused).keys():
                refused.update(report["refused"])
                refusals.end_those_in_need(self._core, self._core.scheduler.requests.values())
        findings = [
            Finding(patch_id, is_kernel, f"{cause} (rank {rank})")
            for rank, news in enumerate(ranks)
            for patch_id, is_kernel, cause in (news.findings if news else ())
        ]
        disagreement = _disagreement(ranks)
        if disagreement and not findings:
            findings = self._suspects(disagreement)
        if findings or disagreement:
            self._take_out(findings, disagreement)
            self.run_now()

    def _suspects(self, disagreement: str) -> list[Finding]:
        """No audit names the cause. Take out all that can go, and the next time, stop."""
        if self._have_disagreed:
            raise PatchError(
                f"ascend_patches stops the engine: {disagreement} again, so its answers are "
                "corrupt. Check the cards, and that every node has the same image and settings. "
                "To serve such answers, set ASCEND_PATCH_RANK_AUDIT=0."
            )
        self._have_disagreed = True
        suspects = engine.ask_ranks(self._core, "suspects", disagreement)
        return [finding for found in suspects for finding in found or ()]

    def _take_out(self, findings: list[Finding], disagreement: str) -> None:
        if not engine.can_order(self._core):
            raise PatchError(
                f"ascend_patches stops the engine: {disagreement or findings[0]}, and Ray's "
                "executor cannot change all ranks at the same step. Please report it."
            )
        # Each once, and as plain tuples, which a node that lacks this package can read too.
        order = list({finding[:2]: tuple(finding) for finding in findings}.values())
        errors = engine.ask_ranks(self._core, "take_out", order, disagreement)
        for rank, (report, error) in enumerate(zip(self.reports, errors, strict=True)):
            if report and error != "":
                cause = error or f"rank {rank} failed to take wrong code out, so the engine stops."
                raise PatchError(cause)


def _disagreement(ranks: Sequence[News | None]) -> str:
    first_seen: dict[Any, tuple[int, int]] = {}
    for rank, news in enumerate(ranks):
        for step, digest in news.digests.items() if news else ():
            other, its_digest = first_seen.setdefault(step, (rank, digest))
            if digest != its_digest:
                return f"ranks {other} and {rank} drew different tokens"
    return ""
