"""The `ascend_patches_*` series on vLLM's own /metrics. A scrape asks only the engines."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ascend_patches.server.rounds import REPORTS

# An engine answers between steps. After a longer step, the scrape gets the reports before.
_WAIT_SECONDS = 2
_WHERE = ("engine", "rank")
_VERSIONS = (
    *("ascend_patches", "vllm", "vllm_ascend", "chip", "cann", "torch_npu", "triton"),
    *("vllm_taken_for", "vllm_ascend_taken_for"),
)
_COUNTERS = {
    "calls": ("calls", "Calls that reached the patch."),
    "errors": ("errors", "Errors that passed through the patch."),
    "audits": ("audited", "Steps that the audit compared with the reference."),
    "audit_mismatches": ("mismatches", "Audited steps that differed from the reference."),
}
_RANK_COUNTERS = {
    "token_checks": "Steps whose tokens the rank offered for comparison with the other ranks'.",
    "disagreements": "Times that the engine found that its ranks drew different tokens.",
    "empty_rows": "Rows of logits that had no token to draw: all were NaN, or banned.",
}
Reports = list[dict[str, Any] | None]


def expose(original: Any, self: Any, app: Any, *args: Any, **kwargs: Any) -> Any:
    """Add to the route's response: with several API servers, it ignores what is registered."""

    def get(path: str, **options: Any) -> Any:
        def add_routes(endpoint: Callable[[Request], Response]) -> None:
            ours = _with_our_series(endpoint)
            type(app).get(app, path, **options)(ours)
            # vLLM would answer this from its registry alone.
            type(app).get(app, f"{path}/", **options | {"include_in_schema": False})(ours)

        return add_routes

    app.get = get
    try:
        return original(self, app, *args, **kwargs)
    finally:
        del app.get


def _with_our_series(endpoint: Callable[[Request], Response]) -> Callable[..., Any]:
    collector = Collector()

    async def metrics(request: Request) -> Response:
        await collector.refresh(request)
        theirs = await run_in_threadpool(endpoint, request)
        if "content-encoding" in theirs.headers:  # vLLM's own has none
            return theirs
        ours = await run_in_threadpool(generate_latest, collector)
        return Response(bytes(theirs.body) + ours, media_type=theirs.headers["content-type"])

    return metrics


class Collector:
    def __init__(self) -> None:
        # By engine: when it last answered, and each rank's report.
        self.engines: dict[int, tuple[float, Reports]] = {}
        self._asking: dict[int, asyncio.Task[None]] = {}

    async def refresh(self, request: Request) -> None:
        client = getattr(getattr(request.app.state, "engine_client", None), "engine_core", None)
        indices = getattr(client, "engine_ranks_managed", ())
        present = dict(zip(indices, getattr(client, "core_engines", ()), strict=False))
        # Engines come and go under elastic scaling.
        self.engines = {index: self.engines.get(index, (0, [])) for index in present}
        for index, engine in present.items():
            # vLLM's client fails on the answer to a cancelled call, so a slow one is left to run.
            if index not in self._asking or self._asking[index].done():
                self._asking[index] = asyncio.create_task(self._ask(client, index, engine))
        if present:
            await asyncio.wait([self._asking[index] for index in present], timeout=_WAIT_SECONDS)

    async def _ask(self, client: Any, index: int, engine: Any) -> None:
        try:
            reports = await client._call_utility_async(REPORTS, engine=engine)
            self.engines[index] = (time.time(), json.loads(reports))
        except Exception:
            self.engines[index] = (0, [])  # it has died, or runs unpatched

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"ascend_patches_{name}", text, labels=labels)

        where = (*_WHERE, "patch")
        answered = gauge(
            "report_timestamp_seconds", "When the engine last answered; 0 if it cannot.", "engine"
        )
        up = gauge("up", "1 if the rank runs ascend_patches.", *_WHERE)
        info = gauge("info", "The rank's versions and chip.", *_WHERE, *_VERSIONS)
        state = gauge("state", "1 for the patch's present state.", *where, "state")
        backend = gauge("backend", "1 for the back end that serves the patch.", *where, "backend")
        fallback = gauge(
            "fallback", "1 if the patch's kernel, or the patch, is out of service.", *where
        )
        counters = {
            key: CounterMetricFamily(f"ascend_patches_{name}", text, labels=where)
            for name, (key, text) in _COUNTERS.items()
        }
        handed_back = CounterMetricFamily(
            "ascend_patches_handed_back",
            "Steps that the patch left to the release's own code.",
            labels=(*where, "reason"),
        )
        of_ranks = {
            name: CounterMetricFamily(f"ascend_patches_{name}", text, labels=_WHERE)
            for name, text in _RANK_COUNTERS.items()
        }
        for engine, (when, reports) in list(self.engines.items()):
            answered.add_metric([str(engine)], when)
            for number, report in enumerate(reports):
                rank = [str(engine), str(number)]
                up.add_metric(rank, report is not None)
                if report is None:
                    continue
                info.add_metric([*rank, *(report["versions"].get(v) or "" for v in _VERSIONS)], 1)
                for name, counter in of_ranks.items():
                    counter.add_metric(rank, report[name])
                for patch in report["patches"]:
                    labels = [*rank, patch["id"]]
                    state.add_metric([*labels, patch["state"]], 1)
                    for reason, steps in patch["handed_back"].items():
                        handed_back.add_metric([*labels, reason], steps)
                    if patch["backend"]:
                        backend.add_metric([*labels, patch["backend"]], 1)
                    # Most patches are for other releases, and would only add empty series.
                    if patch["state"] != "skipped" or patch["fallback"]:
                        fallback.add_metric(labels, patch["fallback"] is not None)
                        for key, counter in counters.items():
                            counter.add_metric(labels, patch[key])
        yield from (
            answered,
            handed_back,
            up,
            info,
            state,
            backend,
            fallback,
            *counters.values(),
            *of_ranks.values(),
        )
